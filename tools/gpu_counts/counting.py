"""From a recording of work on a CPU that stands for a GPU, to counts."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import tensorflow as tf

from rnnt.ops import devices
from tools.gpu_counts import XLA_OPTION, cudnn, kernels
from tools.gpu_counts.graphs import Graph, Output, Runs
from tools.gpu_counts.recording import record

GPU = "/device:CPU:1"
"""The logical device that stands for the GPU. CPU:0 is its host."""

_XLA_CONTROL = {"while", "conditional", "call"}


@dataclasses.dataclass
class Counts:
    """Each attribute counts by op or by place in the graph; its `total()` is the sum.

    Attributes:
        launches: Runs of ops that give the GPU work, outside XLA.
        xla_kernels: Runs of the kernels that XLA made, as the CPU's compiler fused them.
        waits: The times that the host needs a value that the GPU has yet to compute.
        uploads: Copies from the host to the GPU, which nothing waits for.
        no_kernel: Runs of ops that a GPU would leave to the CPU.
        turns: Runs of loops' bodies, in XLA too.
    """

    launches: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    xla_kernels: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    waits: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    uploads: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    no_kernel: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    turns: collections.Counter = dataclasses.field(default_factory=collections.Counter)


@contextlib.contextmanager
def simulated_gpu() -> Iterator[None]:
    """Within it `GPU` is the device in scope, `rnnt` takes it for a GPU, and cuDNN's LSTM has a stand-in.

    The process needs two logical CPUs.
    """

    def type_of(name: str) -> str:
        return "GPU" if name.endswith(GPU) else "CPU"

    remapping = tf.config.optimizer.get_experimental_options().get("remapping", True)
    tf.config.optimizer.set_experimental_options({"remapping": False})  # It fuses ops into kernels of the CPU's.
    try:
        with tf.device(GPU), mock.patch.object(devices, "_type_of", type_of), cudnn.standing_in():
            yield
    finally:
        tf.config.optimizer.set_experimental_options({"remapping": remapping})


def count(work: Callable[[], object]) -> Counts:
    """Runs `work` twice, and counts the second run. Call it within `simulated_gpu`.

    Raises:
        RuntimeError: If something ran that cannot be accounted for, or TensorFlow was built without GPU kernels.
    """
    if not kernels.has_gpu_kernels():
        raise RuntimeError("This build of TensorFlow registers no GPU kernels. The wheel for Linux on x86 does.")
    recording, counts = record(work), Counts()
    for function, calls in recording.calls.items():
        graph = recording.graphs[function]
        _count_graph(graph, graph.runs(recording.nodes.get(function, {}), calls), counts)
    for number, ran in recording.instructions.items():
        _count_program(recording.programs[number], ran, counts)
    counts.launches.update({f"eager {op}": times for op, times in recording.eager.items() if kernels.launches(op)})
    return Counts(*(+counter for counter in vars(counts).values()))


def _count_graph(graph: Graph, runs: Runs, counts: Counts) -> None:
    chosen: dict[str, kernels.Kernel] = {}
    for name, node in graph.nodes.items():
        times, kernel = runs.of(Output(name, -1)), None
        if node.device.endswith(GPU) and (kernel := kernels.on_gpu(node)) is None:
            counts.no_kernel[f"{_place(name)}: {kernels.signature(node)}"] += times
        chosen[name] = kernel = kernel or kernels.on_host(node)
        op = "CudnnRNN" if kernels.is_stand_in(node) else node.op
        counts.launches[f"{_place(name)}: {op}"] += times * kernel.launches
        counts.waits[f"{_place(name)}: within {node.op}"] += times * kernel.reads_back
        if node.op == "LoopCond":
            counts.turns[_place(name)] += runs.turns(node)

    # All the readers of an output share one copy of it, which is made whenever it has a value.
    crossings = {
        source: node.op
        for name, node in graph.nodes.items()
        for source, on_gpu in zip(graph.inputs(node), chosen[name].inputs, strict=True)
        if chosen[source.node].outputs[source.port] != on_gpu and not _only_synchronizes(source.node)
    }
    for source, reader in crossings.items():
        kind = counts.waits if chosen[source.node].outputs[source.port] else counts.uploads
        kind[f"{_place(source.node)}: {graph.nodes[source.node].op} to {reader}"] += runs.of(source)

    # Whether Python reads a call's results is not seen, so it is taken to. Only the first that it reads holds it up.
    if results := [name for name, node in graph.nodes.items() if node.op == "_Retval" and any(chosen[name].inputs)]:
        counts.waits["a call's results"] += runs.of(Output(results[0], -1))


def _count_program(program: Any, ran: Mapping[str, int], counts: Counts) -> None:
    """On a GPU the host drives XLA's control flow, and reads each test unless the number of turns is known."""
    place = re.sub(r"^a_inference_|_\d+_.*$", "", program.name)
    computations = {computation.id: computation for computation in program.computations}
    for instruction in (each for computation in computations.values() for each in computation.instructions):
        if not (times := ran.get(instruction.name, 0)):
            continue
        if "xla_cpu_small_call" in instruction.frontend_attributes.map:
            raise RuntimeError(f"XLA hid a loop of {place} in one kernel. Set XLA_FLAGS={XLA_OPTION} before it starts.")
        if instruction.opcode not in _XLA_CONTROL:
            counts.xla_kernels[place] += times
        elif instruction.opcode == "conditional":
            counts.waits[f"{place}: a branch in XLA"] += times
        elif instruction.opcode == "while":
            body = computations[instruction.called_computation_ids[0]]
            turns = max(ran.get(each.name, 0) for each in body.instructions)
            counts.turns[f"{place} in XLA"] += turns
            if b"known_trip_count" not in instruction.backend_config:
                counts.waits[f"{place}: a loop's test in XLA"] += times + turns


def _only_synchronizes(name: str) -> bool:
    """An empty tensor that stands for a control dependency between devices."""
    return "/ctrl/" in name


def _place(name: str) -> str:
    """A node's name scopes, without the numbers that tell like layers apart."""
    scopes = (re.sub(r"_?\d+$", "", scope) for scope in name.split("/")[:-1])
    return "/".join(dict.fromkeys(scope for scope in scopes if scope and scope != "objective")) or "top"
