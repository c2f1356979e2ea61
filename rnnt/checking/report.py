"""Runs a check, and words its report."""

import logging
import platform
import traceback
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from rnnt import __version__
from rnnt.checking.measuring import config_for, measure
from rnnt.checking.reference import cpu_reference
from rnnt.checking.results import Difference, Measured, compare
from rnnt.errors import Failure, PeerLost, UserError
from rnnt.runners.distribute.devices import describe, make_strategy
from rnnt.runners.distribute.hosts import Hosts
from rnnt.runners.faults.watchdog import Watchdog
from rnnt.system.cpus import usable_cpus

_log = logging.getLogger(__name__)


def check_devices(devices: str, precisions: Sequence[str] | None, overrides: Sequence[str]) -> Iterator[str]:
    """Yields the lines of the report as they become known, on the first host only.

    Args:
        devices: As `--devices`.
        precisions: By default all that such devices have.
        overrides: Bindings on top of the check's config.

    Raises:
        Failure: After the last line, if a result is too far from the CPU's, or a precision did not run.
        UserError: If a device is absent, or an override is wrong.
    """
    precisions = precisions or ["float32", "mixed_bfloat16"] + ["mixed_float16"] * (not devices.startswith("tpu"))
    config = config_for(devices, "float32", overrides)
    config.check_values(allow_none=True)
    hosts = Hosts(make_strategy(devices, config.value("Recipe.all_reduce")), Watchdog())
    yield from filter(lambda _: hosts.is_chief, _report(hosts, devices, precisions, overrides))


def _report(hosts: Hosts, devices: str, precisions: Sequence[str], overrides: Sequence[str]) -> Iterator[str]:
    tf.config.experimental.enable_tensor_float_32_execution(False)  # Its ten bits would hide a small fault.
    yield from _machine(hosts.strategy)
    yield from (f"Override: {override}" for override in overrides)
    _log.info("Fitting a small model on the CPU, for reference.")
    reference = cpu_reference(overrides)
    yield f"\nOne CPU, float32\n{_times(reference.measured)}"
    failed = []
    for precision in dict.fromkeys(precisions):
        yield f"\n--devices={devices}, {precision}"
        try:
            measured = measure(devices, precision, overrides, reference)
        except (UserError, PeerLost):
            raise
        except Exception:  # Whatever went wrong is what the report is for, and another precision may still work.
            yield traceback.format_exc().rstrip()
            failed.append(f"{precision} did not run")
            continue
        # A TPU multiplies in bfloat16, whatever the type of the matrices.
        rounding = "mixed_bfloat16" if devices.startswith("tpu") else precision
        differences = compare(measured, reference.measured, rounding)
        yield from map(_row, differences)
        yield _times(measured)
        failed += [f"{each.name} in {precision}" for each in differences if not each.agrees]
    if failed:
        yield f"\nFAILED: {', '.join(failed)}."
        raise Failure("These devices do not compute what the CPU does. Please file a bug with the whole report.")
    yield "\nEverything agrees with the CPU."


def _machine(strategy: tf.distribute.Strategy) -> Iterator[str]:
    yield (
        f"rnnt {__version__}, TensorFlow {tf.__version__}, Keras {keras.__version__}, NumPy {np.__version__}, "
        f"Python {platform.python_version()}"
    )
    yield f"{platform.platform()}, {usable_cpus()} CPUs"
    yield f"{describe(strategy)}, {type(strategy).__name__}"
    for gpu in tf.config.get_visible_devices("GPU"):
        details, built = tf.config.experimental.get_device_details(gpu), tf.sysconfig.get_build_info()
        versions = {name: built[name] for name in ("cuda_version", "cudnn_version") if name in built}
        yield f"{gpu.name}: " + ", ".join(f"{name} {value}" for name, value in (details | versions).items())


def _row(each: Difference) -> str:
    verdict = "ok" if each.agrees else "FAILED"
    return f"  {each.name:<18} {each.value:<8.2g} limit {each.limit:<7g} {verdict:<7}{each.detail}".rstrip()


def _times(measured: Measured) -> str:
    return "  seconds: " + ", ".join(f"{name} {seconds:.3g}" for name, seconds in measured.seconds.items())
