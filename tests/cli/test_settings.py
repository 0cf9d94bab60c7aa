import inspect
from dataclasses import dataclass

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import MISSING, OmegaConf, ValidationError

import monolith_torch as mt
from monolith_torch.cli.arguments import for_hydra
from monolith_torch.cli.settings import Section
from monolith_torch.ps.config import ClusterConfig
from monolith_torch.streaming import join


@pytest.mark.parametrize(
    ("place", "target"),
    [
        ("streaming/joiner/job.py:join", join),
        ("training/trainer.py:Trainer", mt.Trainer),
        ("ps/config.py:ClusterConfig", ClusterConfig),
    ],
)
def test_a_section_has_the_arguments_and_defaults_that_python_sees(place, target):
    @dataclass
    class Keys(Section, of=place):
        more: int = 1

    def as_key(default):
        listed = list(default) if isinstance(default, tuple) else default
        return MISSING if default is inspect.Parameter.empty else listed

    expected = {name: as_key(each.default) for name, each in inspect.signature(target).parameters.items()}
    assert Keys().arguments() == expected
    assert OmegaConf.to_container(OmegaConf.structured(Keys)) == expected | {"more": 1}


def test_keys_keep_their_types_and_can_be_left_out_changed_or_unset():
    @dataclass
    class Keys(Section, of="table/config.py:TableConfig", but=["name"], unset=True):
        mode: str = "mean"

    config = OmegaConf.merge(Keys, {"min_count": "3", "expire_after": "1d"})
    given = {key: value for key, value in OmegaConf.to_object(config).arguments().items() if value}
    assert given == {"mode": "mean", "min_count": 3, "expire_after": "1d"} and "name" not in config
    with pytest.raises(ValidationError, match="min_count"):
        config.min_count = "many"


def test_a_files_options_do_not_change_a_models_keys_of_the_same_name():
    typed = ["model.units=64", "model.missing=true", "model.escape=1", "data.units=kg", "data.thousands=,"]
    expected = ["++model.units=64", "++model.missing=true", "++model.escape=1"]
    assert for_hydra(typed, {}) == [*expected, "data.units=['kg']", "data.thousands=','"]


@pytest.mark.parametrize("flags", [[], ["--multirun"]])
@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("data.labels=click", ["click"]),
        ("data.ids=user,item", ["user", "item"]),
        (
            "data.labels=[{name: aimé, one_of: [oui, 'é,a'], weight: 2}]",
            [{"name": "aimé", "one_of": ["oui", "é,a"], "weight": 2}],
        ),
        ("model.user=N° abonné", "N° abonné"),
        ("model.item_features=[Durée (s), price]", ["Durée (s)", "price"]),
    ],
)
def test_names_mean_what_was_typed_also_in_a_sweep(typed, value, flags):
    [override] = OverridesParser.create().parse_overrides(for_hydra([typed, *flags], {})[:1])
    assert override.value() == value
