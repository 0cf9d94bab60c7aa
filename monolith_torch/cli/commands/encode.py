"""Count feature values, number those that are frequent enough, and write the samples as those numbers.

monolith-torch encode data=criteo data.path=train.txt min_count=2 engine=local output=encoded
"""

from dataclasses import dataclass, field

from monolith_torch.cli.sections.data import DataConfig
from monolith_torch.cli.settings import Section


@dataclass
class EncodeConfig(Section, of="encoding/job.py:encode", but=["dataset"]):
    data: DataConfig = field(default_factory=DataConfig)


def run(config: EncodeConfig) -> None:
    from monolith_torch.encoding import encode

    data = config.data.load().sample_negatives(config.data.negative_rate)
    print(encode(data, **config.arguments()))
