"""The hosts that Slurm's variables or TF_CONFIG name, and this process's role among them."""

import contextlib
import os
from collections.abc import Iterator

import tensorflow as tf

from rnnt.errors import UserError

_resolvers = tf.distribute.cluster_resolver
_TRAINERS = ("chief", "worker")
_TF_CONFIG_FIX = 'TF_CONFIG must read {"cluster": {"worker": [ADDRESSES]}, "task": {"type": "worker", "index": I}}.'


def is_evaluator() -> bool:
    """Whether TF_CONFIG makes this process the evaluator, which scores checkpoints and takes no part in training."""
    with _explained(_TF_CONFIG_FIX):
        return bool(os.environ.get("TF_CONFIG")) and _resolvers.TFConfigClusterResolver().task_type == "evaluator"


def spans_hosts(devices: str) -> bool:
    """Whether this process must join others, given its `--devices`."""
    return devices == "slurm" or (bool(os.environ.get("TF_CONFIG")) and not is_evaluator())


def cluster_of(devices: str, gpus: int) -> tf.distribute.cluster_resolver.ClusterResolver:
    """Returns the hosts that train, each with `gpus` GPUs, and which of them this is.

    Raises:
        UserError: If the variables are missing or malformed, or give this process a role that training has no use for.
    """
    with _explained("Start the command with srun." if devices == "slurm" else _TF_CONFIG_FIX):
        jobs, role, index = _from_slurm() if devices == "slurm" else _from_tf_config()
        tf.train.ClusterSpec(jobs).task_address(role, index)
    if others := sorted(jobs.keys() - {*_TRAINERS, "evaluator"}):
        raise UserError(
            f"TF_CONFIG has tasks of type {others[0]!r}. Training is synchronous: use only chief, worker and evaluator."
        )
    spec = tf.train.ClusterSpec({name: tasks for name, tasks in jobs.items() if name in _TRAINERS})
    return _resolvers.SimpleClusterResolver(
        spec, task_type=role, task_id=index, num_accelerators={"GPU": gpus}, rpc_layer="grpc"
    )


def _from_tf_config() -> tuple[dict[str, list[str]], str, int]:
    found = _resolvers.TFConfigClusterResolver()
    return found.cluster_spec().as_dict(), found.task_type, found.task_id


def _from_slurm() -> tuple[dict[str, list[str]], str, int]:
    port = 20000 + int(os.environ["SLURM_JOB_ID"]) % 600 * 16
    # Slurm itself hands out the GPUs; the counts here only keep the resolver from calling nvidia-smi.
    found = _resolvers.SlurmClusterResolver(port_base=port, gpus_per_node=64, gpus_per_task=1, auto_set_gpu=False)
    jobs, index = found.cluster_spec().as_dict(), found.task_id
    if node := os.environ.get("SLURMD_NODENAME"):
        # The resolver sorts hosts as text, node10 before node9, so Slurm's rank may point at another host's address.
        index = jobs["worker"].index(f"{node}:{port + int(os.environ['SLURM_LOCALID'])}")
    return jobs, "worker", index


@contextlib.contextmanager
def _explained(fix: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"Cannot tell which hosts take part ({error}). {fix}") from error
