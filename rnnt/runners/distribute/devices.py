"""From `--devices` to a distribution strategy. A device that was asked for and is absent is an error."""

import contextlib
import functools
import os
import re

import tensorflow as tf

from rnnt.errors import UserError

_resolvers = tf.distribute.cluster_resolver
_RESTART = "TensorFlow has already started in this process. Restart it (in a notebook, the kernel) and ask first."

_WITHIN_HOST = {
    "auto": lambda: None,
    "nccl": tf.distribute.NcclAllReduce,
    "hierarchical": tf.distribute.HierarchicalCopyAllReduce,
    "one_device": tf.distribute.ReductionToOneDevice,
}
_BETWEEN_HOSTS = ("auto", "nccl", "ring")


def make_strategy(devices: str = "auto", all_reduce: str = "auto") -> tf.distribute.Strategy:
    """Makes the distribution strategy for some devices. If TF_CONFIG is set, it joins that cluster.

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


def spans_hosts(devices: str) -> bool:
    return devices == "slurm" or bool(os.environ.get("TF_CONFIG"))


def describe(strategy: tf.distribute.Strategy) -> str:
    specs = map(tf.DeviceSpec.from_string, strategy.extended.worker_devices)
    names = [f"{spec.device_type}:{spec.device_index or 0}" for spec in specs]
    count = strategy.num_replicas_in_sync
    hosts = f" on each of {count // len(names)} hosts" * (count > len(names))
    return f"{count} replica{'s' * (count > 1)} ({', '.join(names)}{hosts})"


def _grow_gpu_memory() -> None:
    """Makes TensorFlow take GPU memory as it needs it, unless it has already started."""
    with contextlib.suppress(RuntimeError):
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


def _local_devices(devices: str) -> list[str]:
    kind, _, which = devices.partition(":")
    gpus = tf.config.get_visible_devices("GPU")
    _grow_gpu_memory()
    if kind == "cpu" or (kind != "gpu" and not gpus):
        return _cpus(int(which or 1))
    indices = [int(index) for index in which.split(",")] if which else list(range(len(gpus)))
    if not indices or max(indices) >= len(gpus) or len(set(indices)) < len(indices):
        raise UserError(
            f"--devices={devices}, but TensorFlow sees {len(gpus)} GPUs. Name each at most once, counting from 0. If "
            "some are missing, check nvidia-smi and CUDA_VISIBLE_DEVICES, and install the `cuda` extra."
        )
    return [f"/GPU:{index}" for index in indices]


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
    implementation = tf.distribute.experimental.CommunicationImplementation[all_reduce.upper()]
    options = tf.distribute.experimental.CommunicationOptions(implementation=implementation)
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(cluster_of(devices, gpus), options)
    except RuntimeError as error:
        raise UserError(f"Cannot join the cluster: {_RESTART}") from error


def cluster_of(devices: str, gpus: int) -> tf.distribute.cluster_resolver.ClusterResolver:
    """The hosts that Slurm's variables or TF_CONFIG name, and which of them this is."""
    try:
        if devices == "slurm":
            # Slurm itself hands out the GPUs; the counts here only keep the resolver from calling nvidia-smi.
            port = 20000 + int(os.environ["SLURM_JOB_ID"]) % 600 * 16
            found = _resolvers.SlurmClusterResolver(
                port_base=port, gpus_per_node=64, gpus_per_task=1, auto_set_gpu=False
            )
        else:
            found = _resolvers.TFConfigClusterResolver()
        spec = found.cluster_spec()
        spec.task_address(found.task_type, found.task_id)
    except (KeyError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        fix = (
            "Start the command with srun."
            if devices == "slurm"
            else 'TF_CONFIG must read {"cluster": {"worker": [ADDRESSES]}, "task": {"type": "worker", "index": I}}.'
        )
        raise UserError(f"Cannot tell which hosts take part ({error}). {fix}") from error
    return _resolvers.SimpleClusterResolver(
        spec, task_type=found.task_type, task_id=found.task_id, num_accelerators={"GPU": gpus}, rpc_layer="grpc"
    )


def _tpu(name: str) -> tf.distribute.Strategy:
    try:
        resolver = _resolvers.TPUClusterResolver(tpu=name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise UserError(f"Cannot use the TPU {name!r}: {error}\nOn a TPU VM, pass --devices=tpu:local.") from error
    return tf.distribute.TPUStrategy(resolver)
