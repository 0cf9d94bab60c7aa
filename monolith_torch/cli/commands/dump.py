"""Copy a topic of examples into time-partitioned Parquet files, each record exactly once.

monolith-torch dump input=kafka://host:9092/examples output=hdfs://nn/examples
"""

from monolith_torch.cli.settings import given
from monolith_torch.cli.signals import stop_on_signals
from monolith_torch.cli.signature_keys import with_keys_of
from monolith_torch.streaming import dump


@with_keys_of(dump, but=["stop"])
class DumpConfig:
    pass


def run(config: DumpConfig) -> None:
    with stop_on_signals() as stop:
        print(dump(**given(config), stop=stop))
