"""Copy a topic of examples into time-partitioned Parquet files, each record exactly once.

monolith-torch dump input=kafka://host:9092/examples output=hdfs://nn/examples
"""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from monolith_torch.cli.settings import given
from monolith_torch.cli.signals import stop_on_signals


@dataclass
class DumpConfig:
    input: str = MISSING
    output: str = MISSING
    partition_by: str = "date"
    timestamp: str = "timestamp"
    time_format: str | None = None
    interval: Any = "5m"
    max_records: int = 250_000
    dead_letter: str | None = None
    drain: bool = False
    kafka: dict[str, Any] = field(default_factory=dict)


def run(config: DumpConfig) -> None:
    with stop_on_signals() as stop:
        from monolith_torch.streaming import dump

        print(dump(**given(config), stop=stop))
