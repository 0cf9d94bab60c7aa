"""Pair features with actions by request_id, and write one labelled example for each request.

monolith-torch join feature_log=URL action_log=URL output=URL window=1h 'labels=[click]'
"""

from contextlib import nullcontext

from monolith_torch.cli.settings import given
from monolith_torch.cli.signals import stop_on_signals
from monolith_torch.cli.signature_keys import with_keys_of
from monolith_torch.data.kafka.topic import is_topic
from monolith_torch.streaming import join


@with_keys_of(join, but=["stop"])
class JoinConfig:
    pass


def run(config: JoinConfig) -> None:
    settings = given(config)
    # A join of files has nothing to commit, so a signal just interrupts it.
    with stop_on_signals() if is_topic(settings["feature_log"]) else nullcontext() as stop:
        print(join(**settings, stop=stop))
