"""From `--devices` to a distribution strategy. A device that was asked for and is absent is an error."""

import contextlib
import functools
import re

import tensorflow as tf

from rnnt.errors import UserError
from rnnt.runners.distribute.cluster import cluster_of, spans_hosts

_resolvers = tf.distribute.cluster_resolver
_RESTART = "TensorFlow has already started in this process. Restart it (in a notebook, the kernel) and ask first."

_WITHIN_HOST = {
    "auto": tf.distribute.NcclAllReduce,  # TensorFlow's own choice gives up NCCL as soon as any GPU is hidden.
    "nccl": tf.distribute.NcclAllReduce,
    "hierarchical": tf.distribute.HierarchicalCopyAllReduce,
    "one_device": tf.distribute.ReductionToOneDevice,
}
_BETWEEN_HOSTS = ("auto", "nccl", "ring")


def make_strategy(devices: str = "auto", all_reduce: str = "auto") -> tf.distribute.Strategy:
    """Makes the distribution strategy for some devices. If TF_CONFIG is set, it joins that cluster.

    Unless TensorFlow has already started, the GPUs that are not chosen are hidden from it for the rest of the process.

    Args:
        devices: `auto`, `cpu`, `cpu:N`, `gpu`, `gpu:I,J`, `tpu:NAME` or `slurm`.
        all_reduce: `auto`, `nccl` or `ring`; on one host also `hierarchical` or `one_device`.

    Returns:
        A strategy in whose scope to build a model for `TrainRunner`.

    Raises:
        UserError: If a device is absent, or needs set-up that must come before TensorFlow starts.
    """
    if devices.startswith("tpu:"):
        return _tpu(devices.removeprefix("tpu:"))
    if not re.fullmatch(r"auto|slurm|cpu(:[1-9]\d*)?|gpu(:\d+(,\d+)*)?", devices):
        raise UserError(f"--devices={devices} is none of auto, cpu, cpu:N, gpu, gpu:I,J, tpu:NAME and slurm.")
    if spans_hosts(devices):
        return _several_hosts(devices, all_reduce)
    names = _local_devices(devices)
    if all_reduce not in _WITHIN_HOST:
        raise UserError(f"Recipe.all_reduce is {all_reduce!r}; on one host choose one of {', '.join(_WITHIN_HOST)}.")
    if len(names) == 1:
        return tf.distribute.OneDeviceStrategy(names[0])
    if names[0].startswith("/CPU"):
        if all_reduce not in ("auto", "one_device"):
            raise UserError(f"Recipe.all_reduce = {all_reduce!r} needs GPUs. On CPUs leave it at 'auto'.")
        all_reduce = "one_device"
    return tf.distribute.MirroredStrategy(names, _WITHIN_HOST[all_reduce]())


def describe(strategy: tf.distribute.Strategy) -> str:
    specs = map(tf.DeviceSpec.from_string, strategy.extended.worker_devices)
    names = [f"{spec.device_type}:{spec.device_index or 0}" for spec in specs]
    count = strategy.num_replicas_in_sync
    hosts = f" on each of {count // len(names)} hosts" * (count > len(names))
    return f"{count} replica{'s' * (count > 1)} ({', '.join(names)}{hosts})"


@functools.cache
def _offered_gpus() -> list[tf.config.PhysicalDevice]:
    """The GPUs that `--devices` counts: those that were visible before we hid any."""
    return tf.config.get_visible_devices("GPU")


def _local_devices(devices: str) -> list[str]:
    kind, _, which = devices.partition(":")
    gpus = _offered_gpus()
    if kind == "cpu" or (kind != "gpu" and not gpus):
        _show_only([])
        return _cpus(int(which or 1))
    indices = [int(index) for index in which.split(",")] if which else list(range(len(gpus)))
    if not indices or max(indices) >= len(gpus) or len(set(indices)) < len(indices):
        raise UserError(
            f"--devices={devices}, but TensorFlow sees {len(gpus)} GPUs. Name each at most once, counting from 0. If "
            "some are missing, check nvidia-smi and CUDA_VISIBLE_DEVICES, and install the `cuda` extra."
        )
    visible = _show_only([gpus[index] for index in sorted(indices)])
    if any(gpus[index] not in visible for index in indices):
        raise UserError(f"--devices={devices} needs a GPU that an earlier choice has hidden: {_RESTART}")
    return [f"/GPU:{visible.index(gpus[index])}" for index in indices]  # TensorFlow numbers only those that it sees.


def _show_only(gpus: list[tf.config.PhysicalDevice]) -> list[tf.config.PhysicalDevice]:
    """Hides the other GPUs, on each of which TensorFlow would start a context, and takes memory only as it is needed.

    Returns:
        The visible GPUs. Once TensorFlow has started, they stay as they are.
    """
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    return tf.config.get_visible_devices("GPU")


def _cpus(count: int) -> list[str]:
    cpu = tf.config.list_physical_devices("CPU")[0]
    if count > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
        try:
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
        except RuntimeError as error:
            raise UserError(f"Cannot make {count} CPU replicas: {_RESTART}") from error
    return [f"/CPU:{index}" for index in range(count)]


@functools.cache  # A process joins its cluster once.
def _several_hosts(devices: str, all_reduce: str) -> tf.distribute.Strategy:
    if ":" in devices:
        raise UserError(f"With TF_CONFIG set, --devices={devices} is not offered. Use auto and CUDA_VISIBLE_DEVICES.")
    if all_reduce not in _BETWEEN_HOSTS:
        raise UserError(
            f"Recipe.all_reduce is {all_reduce!r}; between hosts choose one of {', '.join(_BETWEEN_HOSTS)}."
        )
    gpus = sum(name.startswith("/GPU") for name in _local_devices(devices))
    if all_reduce == "nccl" and not gpus:
        raise UserError("Recipe.all_reduce = 'nccl' needs GPUs. On CPUs choose 'ring'.")
    if all_reduce == "auto" and gpus:
        all_reduce = "nccl"  # TensorFlow's AUTO means a ring over gRPC, through the hosts' memory.
    implementation = tf.distribute.experimental.CommunicationImplementation[all_reduce.upper()]
    options = tf.distribute.experimental.CommunicationOptions(implementation=implementation)
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(cluster_of(devices, gpus), options)
    except RuntimeError as error:
        raise UserError(f"Cannot join the cluster: {_RESTART}") from error


def _tpu(name: str) -> tf.distribute.Strategy:
    try:
        resolver = _resolvers.TPUClusterResolver(tpu=name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise UserError(
            f"Cannot use the TPU {name!r}: {error}\nOn a TPU VM, pass --devices=tpu:local. Install the `tpu` extra, "
            "and then run `pip install --force-reinstall --no-deps tensorflow-tpu`."
        ) from error
    return tf.distribute.TPUStrategy(resolver)
