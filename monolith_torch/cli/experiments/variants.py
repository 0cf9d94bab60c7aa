"""The config of each variant: the experiment's, with the variant's overrides on top."""

import dataclasses
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import cast

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from monolith_torch.cli.arguments import for_hydra
from monolith_torch.cli.commands.experiment import ExperimentConfig

_GROUPS = ("data", "model", "table", "optimizer", "schedule")


def variants_of(config: ExperimentConfig) -> dict[tuple[str, str], ExperimentConfig]:
    """A config for each variant and column, by their names."""
    cells = itertools.product((config.columns or {"": ""}).items(), config.variants.items())
    return {
        (variant, column): _overridden(config, f"{own} {shared}".split())
        for (column, shared), (variant, own) in cells
    }


def _overridden(config: ExperimentConfig, overrides: Sequence[str]) -> ExperimentConfig:
    # The groups come last, so that `model=dcn` is merged over the experiment's model and keeps its `dim`.
    defaults = ["variant_keys", "_self_", *({group: None} for group in _GROUPS)]
    ConfigStore.instance().store("variant_keys", ExperimentConfig)
    ConfigStore.instance().store("variant", {"defaults": defaults, **dataclasses.asdict(config)})
    # With --config-dir or another flag, Hydra is still running, and also finds the user's own groups.
    is_running = GlobalHydra.instance().is_initialized()
    with (
        nullcontext()
        if is_running
        else initialize_config_module("monolith_torch.configs", version_base="1.3")
    ):
        return cast(ExperimentConfig, OmegaConf.to_object(compose("variant", for_hydra(overrides, {}))))
