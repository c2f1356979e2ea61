from rnnt import list as listing
from rnnt.config.config import Config, shipped_configs


def test_every_config_is_listed_with_what_it_is_for(capsys):
    assert listing.main([]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines.keys() == set(shipped_configs()) and lines["models/lstm.gin"].startswith("The streaming LSTM")


def test_the_components_listing_is_itself_a_valid_config(capsys, tmp_path):
    assert listing.main(["components"]) == 0
    (tmp_path / "all.gin").write_text(capsys.readouterr().out)
    config = Config([tmp_path / "all.gin"])
    with config.active():
        assert (config.values()["ConformerEncoder.blocks"], config.values()["PrunedLoss.band"]) == (16, 5)


def test_one_component_is_explained_and_a_wrong_name_corrected(capsys):
    assert listing.main(["TdtJoiner"]) == 0
    assert "a blank never takes 0" in capsys.readouterr().out
    assert listing.main(["TDTjoiner"]) == 2
    assert "Did you mean TdtJoiner" in capsys.readouterr().err
