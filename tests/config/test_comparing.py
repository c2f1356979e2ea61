import dataclasses

import gin
import pytest

from rnnt.config.config import Config, differences


@gin.register
@dataclasses.dataclass
class NewPart:
    size: int = 1


@gin.register
@dataclasses.dataclass
class GrownComponent:
    rate: float = 1.0
    names: tuple = ()
    rules: dict = dataclasses.field(default_factory=dict)
    kind: type = NewPart
    part: NewPart = dataclasses.field(default_factory=NewPart)


def changes(*overrides):
    configs = (Config([], ["Recipe.optimizer=@GrownComponent()", *more]) for more in ((), overrides))
    return list(map(str, differences(*(config.settings(["Recipe.optimizer"]) for config in configs))))


@pytest.mark.parametrize("default", ["rate=1", "names=[]", "rules={}", "kind=@NewPart", "part=@NewPart()"])
def test_a_config_from_before_a_setting_existed_equals_one_that_binds_its_default(default):
    assert changes(f"GrownComponent.{default}") == []


def test_any_other_value_of_a_new_setting_is_a_change():
    assert changes("GrownComponent.rate=2") == ["GrownComponent.rate: 1 -> 2"]
    assert changes("GrownComponent.part=@NewPart()", "NewPart.size=2") == ["NewPart.size: 1 -> 2"]


def test_a_binding_that_does_not_reach_a_default_is_no_change():
    assert changes("NewPart.size=2") == []
