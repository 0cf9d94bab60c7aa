"""Copy a topic of examples into time-partitioned Parquet files, each record exactly once.

monolith-torch dump input=kafka://host:9092/examples output=hdfs://nn/examples
"""

from dataclasses import dataclass, field
from typing import Any

from monolith_torch.cli.settings import Section
from monolith_torch.signals import stop_on_signals


@dataclass
class DumpConfig(Section, of="streaming/dumper/job.py:dump", but=["stop"]):
    kafka: dict[str, Any] = field(default_factory=dict)


def run(config: DumpConfig) -> None:
    with stop_on_signals() as stop:
        from monolith_torch.streaming import dump

        print(dump(**config.arguments(), stop=stop))
