"""Pair features with actions by request_id, and write one labelled example for each request.

monolith-torch join feature_log=URL action_log=URL output=URL window=1h 'labels=[click]'
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from monolith_torch.cli.settings import given
from monolith_torch.cli.signals import stop_on_signals


@dataclass
class JoinConfig:
    feature_log: str = MISSING
    action_log: str = MISSING
    output: str = MISSING
    window: Any = "1h"
    time_format: str | None = None
    labels: list[str] = field(default_factory=lambda: ["click"])
    negative_rate: float = 1.0
    seed: int = 0
    grace: Any = None
    idle_timeout: Any = None
    max_silence: Any = None
    dead_letter: str | None = None
    memory_mb: float = 128
    state_dir: str | None = None
    from_beginning: bool = False
    custom_partitioner: bool = False
    drain: bool = False
    kafka: dict[str, Any] = field(default_factory=dict)


def run(config: JoinConfig) -> None:
    from monolith_torch.data.kafka.topic import is_topic
    from monolith_torch.streaming import join

    # A join of files has nothing to commit, so a signal just interrupts it.
    with stop_on_signals() if is_topic(config.feature_log) else nullcontext() as stop:
        print(join(**given(config), stop=stop))
