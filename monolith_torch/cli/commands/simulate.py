"""Play a data set into two topics, or two files, as traffic with delayed and out-of-order actions.

monolith-torch simulate data=movielens data.path=ml-1m.zip feature_log=URL action_log=URL
"""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from monolith_torch.cli.sections.data import DataConfig
from monolith_torch.cli.settings import given
from monolith_torch.cli.signals import stop_on_signals
from monolith_torch.errors import InputError


@dataclass
class SimulateConfig:
    feature_log: str = MISSING
    action_log: str = MISSING
    actions: list[str] | None = None
    delay: Any = "30s"
    disorder: Any = "2s"
    speed: float | None = None
    seed: int = 0
    data: DataConfig = field(default_factory=DataConfig)
    kafka: dict[str, Any] = field(default_factory=dict)


def run(config: SimulateConfig) -> None:
    from monolith_torch.streaming import simulate

    if config.data.negative_rate != 1:
        raise InputError("simulate plays every row: give negative_rate to join")
    data = config.data.load().in_time_order()  # here, where a signal still interrupts
    with stop_on_signals() as stop:
        print(simulate(**given(config, but=("data",)), data=data, stop=stop))
