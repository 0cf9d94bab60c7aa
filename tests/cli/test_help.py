import pytest
from omegaconf import OmegaConf

import monolith_torch as mt
from monolith_torch.cli.help import keys_of
from monolith_torch.cli.main import COMMANDS, config_class
from tests.cli.commands import run


def without_meaning(kind, **values):
    config = OmegaConf.to_container(OmegaConf.merge(kind, values))
    return [key.name for key in keys_of(config, kind) if len(key.meaning.split()) < 2]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_key_has_a_meaning(command):
    assert without_meaning(config_class(command)) == []


@pytest.mark.parametrize("model", [name for name in mt.models.__all__ if name != "Model"])
def test_so_has_every_argument_of_a_built_in_model(model):
    assert without_meaning(config_class("train"), model={"_target_": f"monolith_torch.models.{model}"}) == []


def test_it_shows_the_chosen_models_keys_and_the_values_as_they_stand(capsys):
    with pytest.raises(SystemExit):
        run("train", "model=dcn", "schedule=replay", "data.path=$HOME.csv", "--help")
    shown = " ".join(capsys.readouterr().out.split())
    for typed in (
        "run_dir=(required) The folder",
        "model.cross_layers=2 ",
        "schedule.slices=100 For",
        "$HOME.csv",
    ):
        assert typed in shown
