import functools
import json
from unittest import mock

import pytest
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.runners import Runner, make_strategy, strategy

GPUS = len(tf.config.list_physical_devices("GPU"))


@pytest.mark.parametrize(
    ("asked", "all_reduce", "message"),
    [
        (f"gpu:{GPUS}", "auto", f"sees {GPUS} GPUs"),
        ("cpu:3", "auto", "Restart"),
        ("cuda", "auto", "none of auto"),
        ("cpu:0", "auto", "none of auto"),
        ("cpu:2", "nccl", "needs GPUs"),
        ("cpu:2", "mpi", "choose one of"),
    ],
)
def test_what_is_absent_is_an_error(asked, all_reduce, message):
    tf.constant(0)
    with pytest.raises(UserError, match=message):
        make_strategy(asked, all_reduce)


class GpuConfig:
    """`tf.config` on a host with three GPUs. As there, nothing can change once TensorFlow has started."""

    def __init__(self):
        self.visible, self.started, self.experimental = ["a", "b", "c"], False, mock.Mock()

    def get_visible_devices(self, kind):
        return self.visible

    def set_visible_devices(self, gpus, kind):
        if self.started and gpus != self.visible:
            raise RuntimeError("Visible devices cannot be modified after being initialized")
        self.visible = gpus


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(strategy, "tf", mock.Mock(config=GpuConfig()))
    monkeypatch.setattr(strategy, "_cpus", lambda count: ["/CPU:0"])
    for name in ("_offered_gpus", "_several_hosts"):
        monkeypatch.setattr(strategy, name, functools.cache(getattr(strategy, name).__wrapped__))
    strategy.tf.distribute.experimental = tf.distribute.experimental
    strategy.tf.train = tf.train
    return strategy.tf


@pytest.mark.parametrize(
    ("all_reduce", "kind"),
    [("auto", tf.distribute.NcclAllReduce), ("hierarchical", tf.distribute.HierarchicalCopyAllReduce)],
)
def test_chosen_gpus_hide_the_others_and_get_memory_growth_and_their_all_reduce(fake, all_reduce, kind):
    make_strategy("gpu:0,2", all_reduce)
    names, chosen = fake.distribute.MirroredStrategy.call_args.args
    assert (fake.config.visible, names, type(chosen)) == (["a", "c"], ["/GPU:0", "/GPU:1"], kind)
    assert fake.config.experimental.set_memory_growth.call_args_list == [mock.call(gpu, True) for gpu in "ac"]


def test_a_gpu_keeps_its_number_after_others_are_hidden_and_a_hidden_one_is_an_error(fake):
    make_strategy("gpu:1,2")
    fake.config.started = True
    make_strategy("gpu:2")
    fake.distribute.OneDeviceStrategy.assert_called_once_with("/GPU:1")
    with pytest.raises(UserError, match=r"hidden.*Restart"):
        make_strategy("gpu:0")


def test_the_cpu_hides_every_gpu(fake):
    make_strategy("cpu")
    assert fake.config.visible == []


def set_task(monkeypatch, role, **more):
    jobs = {"worker": ["a:1", "b:1"], "evaluator": ["c:1"], **more}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": role, "index": 0}}))


@pytest.mark.parametrize(
    ("asked", "all_reduce", "used", "gpus"),
    [("auto", "auto", "NCCL", 3), ("gpu", "ring", "RING", 3), ("cpu", "auto", "AUTO", 0)],
)
def test_hosts_with_gpus_use_nccl_and_do_not_wait_for_the_evaluator(fake, monkeypatch, asked, all_reduce, used, gpus):
    set_task(monkeypatch, "worker")
    make_strategy(asked, all_reduce)
    resolver, options = fake.distribute.MultiWorkerMirroredStrategy.call_args.args
    assert (options.implementation.name, resolver.num_accelerators()) == (used, {"GPU": gpus})
    assert resolver.cluster_spec().as_dict() == {"worker": ["a:1", "b:1"]}


def test_the_evaluator_joins_no_cluster_and_never_trains(fake, monkeypatch, tiny, tmp_path):
    set_task(monkeypatch, "evaluator")
    assert make_strategy("gpu:1") is fake.distribute.OneDeviceStrategy.return_value
    with pytest.raises(UserError, match="evaluator, which must not train"):
        Runner.from_gin([tiny], model_dir=tmp_path)


def test_parameter_servers_are_refused(fake, monkeypatch):
    set_task(monkeypatch, "worker", ps=["d:1"])
    with pytest.raises(UserError, match="tasks of type 'ps'"):
        make_strategy()


def test_a_tpu_is_connected_and_initialised_before_its_strategy():
    # The real resolver would ask a cloud metadata server.
    with mock.patch.object(strategy, "tf") as fake, mock.patch.object(strategy, "_resolvers") as resolvers:
        make_strategy("tpu:local")
        resolver = resolvers.TPUClusterResolver.return_value
        resolvers.TPUClusterResolver.assert_called_once_with(tpu="local")
        assert fake.mock_calls == [
            mock.call.config.experimental_connect_to_cluster(resolver),
            mock.call.tpu.experimental.initialize_tpu_system(resolver),
            mock.call.distribute.TPUStrategy(resolver),
        ]


def test_slurms_variables_give_the_cluster(monkeypatch):
    variables = {"JOB_ID": "601", "PROCID": "1", "STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "1(x2)"}
    for name, value in (variables | {"STEP_NODELIST": "node[07-08]"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    found = strategy.cluster_of("slurm", gpus=4)
    assert found.cluster_spec().as_dict() == {"worker": ["node07:20016", "node08:20016"]}
    assert (found.task_id, found.num_accelerators()) == (1, {"GPU": 4})


@pytest.mark.parametrize(("rank", "node"), [(0, "node9"), (1, "node10")])
def test_a_slurm_task_gets_its_own_hosts_address_however_the_names_sort(monkeypatch, rank, node):
    variables = {"JOB_ID": "0", "PROCID": str(rank), "STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "1(x2)"}
    for name, value in (variables | {"STEP_NODELIST": "node[9-10]", "LOCALID": "0"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("SLURMD_NODENAME", node)
    found = strategy.cluster_of("slurm", gpus=0)
    assert found.cluster_spec().task_address("worker", found.task_id) == f"{node}:20000"


@pytest.mark.parametrize(("asked", "config", "fix"), [("slurm", "", "srun"), ("auto", "{", "TF_CONFIG must read")])
def test_a_cluster_that_cannot_be_read_is_an_error(monkeypatch, asked, config, fix):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(UserError, match=fix):
        make_strategy(asked)
