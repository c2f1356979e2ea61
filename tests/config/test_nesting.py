import gin
import pytest

from rnnt.config.config import Config
from rnnt.config.registry import build
from rnnt.errors import UserError


@gin.register
class Probe:
    def __init__(self, size=0, colour="none", within=None):
        self.size, self.colour, self.within = size, colour, within


@gin.register
class Opener:
    """Opens another config in its constructor, as an objective does that loads a teacher."""

    def __init__(self):
        with Config([], ["Probe.size=2", "mine/Probe.size=3"]).active():
            self.inner = build(Probe)
        self.scope = gin.current_scope()


def test_an_inner_config_sees_nothing_of_the_outer_and_leaves_it_as_it_was():
    outer = Config([], ["Probe.size=1", "Probe.colour=red", "Probe.within=@mine/Opener()"])
    with outer.active():
        probe = build(Probe)
        assert (probe.within.inner.size, probe.within.inner.colour, probe.within.scope) == (2, "none", ["mine"])
        assert "Probe.size = 1" in outer.refuse_unused()
        assert build(Probe).size == 1


def test_what_an_inner_config_builds_is_no_use_of_an_outer_override():
    outer = Config([], ["Probe.size=1"])
    with outer.active(), pytest.raises(UserError, match=r"uses the override Probe\.size"):
        Opener()
        outer.refuse_unused()


def test_an_inner_config_that_fails_leaves_the_outer_as_it_was():
    with Config([], ["Probe.size=1"]).active():
        with pytest.raises(UserError, match="no setting"), Config([], ["Probe.size=2", "Probe.sise=2"]).active():
            pass
        assert build(Probe).size == 1


def test_entering_again_parses_nothing_and_shares_the_record_of_use(monkeypatch):
    config = Config([], ["Probe.size=1"])
    with config.active():
        with Config([], ["Probe.size=2"]).active():
            monkeypatch.delattr(gin, "parse_config")
            with config.active(), config.active():
                assert build(Probe).size == 1
            assert build(Probe).size == 2
        config.refuse_unused()


def test_blocks_may_end_in_any_order_as_in_threads():
    first, second = Config([], ["Probe.size=1"]).active(), Config([], ["Probe.size=2"]).active()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert build(Probe).size == 2
    second.__exit__(None, None, None)
    assert build(Probe).size == 0


def test_the_programs_own_bindings_singletons_and_lock_come_back(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("import gin\n@gin.register\ndef late_function(size=0): return size\n")
    (tmp_path / "late.gin").write_text("import late_module\nlate_function.size = 4\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        gin.parse_config(
            "import json\nProbe.size = 7\nProbe.within = @one/singleton()\none/singleton.constructor = @Opener"
        )
        gin.finalize()
        shared, before = build(Probe).within, (gin.config_str(), gin.operative_config_str())
        with Config([tmp_path / "late.gin"]).active():
            assert (build(Probe).size, build("late_function")) == (0, 4)
        assert (gin.config_str(), gin.operative_config_str()) == before
        assert gin.config_is_locked() and build(Probe).within is shared
    finally:
        gin.clear_config()
