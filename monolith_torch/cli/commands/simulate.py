"""Play a data set into two topics, or two files, as traffic with delayed and out-of-order actions.

monolith-torch simulate data=movielens data.path=ml-1m.zip feature_log=URL action_log=URL
"""

from dataclasses import field

from monolith_torch.cli.sections.data import DataConfig
from monolith_torch.cli.settings import given
from monolith_torch.cli.signals import stop_on_signals
from monolith_torch.cli.signature_keys import with_keys_of
from monolith_torch.errors import InputError
from monolith_torch.streaming import simulate


@with_keys_of(simulate, but=["stop"])
class SimulateConfig:
    data: DataConfig = field(default_factory=DataConfig)


def run(config: SimulateConfig) -> None:
    if config.data.negative_rate != 1:
        raise InputError("simulate plays every row: give negative_rate to join")
    data = config.data.load().in_time_order()  # here, where a signal still interrupts
    with stop_on_signals() as stop:
        print(simulate(**given(config, but=("data",)), data=data, stop=stop))
