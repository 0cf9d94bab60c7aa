"""Score a file. The output has the input's rows and columns, in their order, and then the predictions.

monolith-torch predict run_dir=runs/a input=new.csv output=scores.csv
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from monolith_torch.cli.sections.data import DialectConfig
from monolith_torch.cli.settings import given
from monolith_torch.errors import InputError


@dataclass
class PredictConfig:
    run_dir: str = MISSING
    input: str = MISSING
    output: str = MISSING
    trust: bool = False
    data: DialectConfig = field(default_factory=DialectConfig)


def run(config: PredictConfig) -> None:
    from monolith_torch.data.formats.outputs import write_tables
    from monolith_torch.data.inputs import read_inputs
    from monolith_torch.serving.load import load

    predictor = load(config.run_dir, trust=config.trust)

    def scored() -> Iterator[Any]:
        blocks = read_inputs(config.input, predictor.features, kind=predictor.data_kind, **given(config.data))
        for written, encoded in blocks:
            for name, column in zip(predictor.columns, predictor.predict_encoded(encoded).T, strict=True):
                if name in written.column_names:
                    raise InputError(f"{config.input} has a column {name!r} already: rename or remove it")
                written = written.append_column(name, [column])
            yield written

    print(f"{write_tables(config.output, scored()):,} predictions written to {config.output}")
