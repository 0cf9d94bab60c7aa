"""Pair features with actions by request_id, and write one labelled example for each request.

monolith-torch join feature_log=URL action_log=URL output=URL window=1h 'labels=[click]'
"""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from monolith_torch.cli.settings import Section
from monolith_torch.signals import stop_on_signals

logger = logging.getLogger(__name__)


@dataclass
class JoinConfig(Section, of="streaming/joiner/job.py:join", but=["stop"]):
    combine: dict[str, Any] = field(default_factory=dict)
    no_action: dict[str, Any] = field(default_factory=dict)
    kafka: dict[str, Any] = field(default_factory=dict)


def run(config: JoinConfig) -> None:
    from monolith_torch.data.kafka.topic import is_topic
    from monolith_torch.streaming import join

    # A join of files has nothing to commit, so a signal just interrupts it.
    with stop_on_signals() if is_topic(config.feature_log) else nullcontext() as stop:
        print(counts := join(**config.arguments(), stop=stop))
    if config.drain and is_topic(config.feature_log) and not counts.requests:
        logger.info("No request was new to this output. To join the earlier ones again, name another output.")
