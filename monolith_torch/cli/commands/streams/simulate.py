"""Play a data set into two topics, or two files, as traffic with delayed and out-of-order actions.

monolith-torch simulate data=movielens data.path=ml-1m.zip feature_log=URL action_log=URL
"""

from dataclasses import dataclass, field
from typing import Any

from monolith_torch.cli.sections.data import DataConfig
from monolith_torch.cli.settings import Section
from monolith_torch.errors import InputError
from monolith_torch.signals import stop_on_signals


@dataclass
class SimulateConfig(Section, of="streaming/simulator.py:simulate", but=["data", "stop"]):
    data: DataConfig = field(default_factory=DataConfig)
    kafka: dict[str, Any] = field(default_factory=dict)


def run(config: SimulateConfig) -> None:
    from monolith_torch.streaming import simulate

    if config.data.negative_rate != 1:
        raise InputError("simulate writes every row: set negative_rate on `join` instead")
    data = config.data.load().in_time_order()  # here, where a signal still interrupts
    with stop_on_signals() as stop:
        print(simulate(**config.arguments(), data=data, stop=stop))
