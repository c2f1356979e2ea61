from unittest import mock

import pytest
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.runners import make_strategy
from rnnt.runners.distribute import devices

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


def test_gpus_get_memory_growth_and_the_chosen_all_reduce():
    with mock.patch.object(devices, "tf") as fake:
        fake.config.get_visible_devices.return_value = fake.config.list_physical_devices.return_value = ["a", "b", "c"]
        make_strategy("gpu:0,2", "nccl")
    names, all_reduce = fake.distribute.MirroredStrategy.call_args.args
    assert names == ["/GPU:0", "/GPU:2"] and isinstance(all_reduce, tf.distribute.NcclAllReduce)
    assert fake.config.experimental.set_memory_growth.call_args_list == [mock.call(gpu, True) for gpu in "abc"]


def test_a_tpu_is_connected_and_initialised_before_its_strategy():
    # The real resolver would ask a cloud metadata server.
    with mock.patch.object(devices, "tf") as fake, mock.patch.object(devices, "_resolvers") as resolvers:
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
    cluster = devices.cluster_of("slurm", gpus=4)
    assert cluster.cluster_spec().as_dict() == {"worker": ["node07:20016", "node08:20016"]}
    assert (cluster.task_id, cluster.num_accelerators()) == (1, {"GPU": 4})


@pytest.mark.parametrize(("asked", "config", "fix"), [("slurm", "", "srun"), ("auto", "{", "TF_CONFIG must read")])
def test_a_cluster_that_cannot_be_read_is_an_error(monkeypatch, asked, config, fix):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(UserError, match=fix):
        make_strategy(asked)
