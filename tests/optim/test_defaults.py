"""A rule has the same defaults however it is asked for."""

import pytest
import torch
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

import monolith_torch as mt
from monolith_torch.training.optimizers import combine

RULES = {
    "adagrad": mt.optim.Adagrad,
    "rowwise_adagrad": mt.optim.RowWiseAdagrad,
    "sgd": mt.optim.SGD,
    "adam": mt.optim.Adam,
    "ftrl": mt.optim.FTRL,
}


def from_the_command_line(name):
    with initialize_config_module("monolith_torch.configs", version_base="1.3"):
        return OmegaConf.to_container(compose(f"optimizer/{name}").optimizer)


@pytest.mark.parametrize("name", RULES)
def test_every_entry_point_gives_a_row_rule_the_defaults_of_its_class(name):
    own = {"name": name}
    for segment, settings in [
        ("vector", {"rows": own}),
        ("linear", {"linear": own}),
        ("vector", {"groups": {"default": own}}),
        ("vector", from_the_command_line(name)),
    ]:
        table = mt.DynamicEmbeddingCollection([mt.TableConfig("t", segments=[mt.Segment(segment, 1)])])
        (built,) = combine(table, settings).optimizers
        assert (type(built), built.defaults) == (RULES[name], RULES[name](table.parameters()).defaults)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "SGD"])
def test_a_dense_optimizer_has_torchs_rate(name):
    model = torch.nn.Linear(1, 1)
    (built,) = combine(model, {"dense": {"name": name.lower()}}).optimizers
    assert built.defaults["lr"] == getattr(torch.optim, name)(model.parameters()).defaults["lr"]


@pytest.mark.parametrize(("features", "rate"), [(2, 0.1), (8, 0.1), (32, 0.025)])
def test_the_damped_rate_falls_with_many_features_and_the_first_step_stays(features, rate):
    model = mt.models.DCNv2(mt.Features([f"f{number}" for number in range(features)], labels=["y"]))
    rows = combine(model, None).param_groups[0]
    assert rows["lr"] == pytest.approx(rate)
    assert rows["lr"] / rows["initial_accumulator_value"] ** 0.5 == pytest.approx(0.1**0.5)
