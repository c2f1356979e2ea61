"""Counts on a CPU what some work would cost a GPU: kernel launches, waits for the host, and ops with no GPU kernel.

    with simulated_gpu():
        function = ...  # Build models and trace functions in here, so that they take their GPU branches.
        print(count(lambda: function(x)).waits)

docs/accelerators.md describes the method and its limits.
"""

XLA_OPTION = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=0"
"""For XLA_FLAGS. Without it the CPU's compiler makes one kernel of a small loop, whose turns are then not seen."""
