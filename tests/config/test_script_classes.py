"""A run that a script trained with classes of its own, opened by a process that has never seen them."""

import json

import pytest

import rnnt.__main__
from rnnt import Recognizer, Runner
from rnnt.config import registry
from rnnt.errors import UserError
from rnnt.module import named_weights
from tests import support

pytestmark = pytest.mark.slow

SCRIPT = """
import sys
import gin
from rnnt import Runner
from rnnt.losses import TransducerObjective
from rnnt.optimizers import Sgd

@gin.register
class ScriptObjective(TransducerObjective):
    def __init__(self, model, share=0.0):
        super().__init__(model)

@gin.register
class ScriptOptimizer(Sgd):
    pass

Runner.from_gin([sys.argv[1], "more.gin"], ["TRAIN_STEPS=1"], "run").train()
"""
MODULE = """
import gin

@gin.register
class ModuleHook:
    def __call__(self, runner, update):
        pass
"""
CONFIG = """
import hooks_beside_the_script
Recipe.hooks = [@ModuleHook()]
Recipe.objective = @ScriptObjective
ScriptObjective.share = 0.5
Recipe.optimizer = @ScriptOptimizer()
ScriptOptimizer.learning_rate = 0.01
"""


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    for name, text in {"script.py": SCRIPT, "hooks_beside_the_script.py": MODULE, "more.gin": CONFIG}.items():
        (folder / name).write_text(text)
    support.run("script", tiny, cwd=folder)
    assert not {"ScriptObjective", "ScriptOptimizer", "ModuleHook"} & set(registry.registered_names())
    return folder / "run"


def test_it_evaluates_on_its_own_eval_data_as_it_did_in_training(run, capsys):
    assert rnnt.__main__.main(["evaluate", f"--model_dir={run}", "--json", "--gin.GreedySearch.max_symbols=2"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(support.metrics(run, "eval")[-1]["loss"])


def test_it_transcribes_and_exports(run, tmp_path):
    assert rnnt.__main__.main(["export", f"--model_dir={run}", f"--output={tmp_path}"]) == 0
    stored, exported = (Recognizer.load(each).transcribe("rnnt://demo/sample.wav") for each in (run, tmp_path))
    assert stored.text == exported.text


def test_it_can_be_fine_tuned(run, tiny, tmp_path):
    weights = named_weights(Runner.from_gin([tiny], [f"INIT_FROM={run}", "SEED=5"], tmp_path, "cpu").model)
    stored = support.last_state(run)
    support.assert_identical(
        {name: weight.numpy() for name, weight in weights.items()},
        {name: stored[f"weights/model/{name}"] for name in weights},
    )


def test_resuming_it_names_what_is_missing(run):
    with pytest.raises(UserError, match=r"config\.gin, line 1: No module named 'hooks_beside_the_script'"):
        Runner.from_gin([], model_dir=run)
