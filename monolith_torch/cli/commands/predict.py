"""Score a file. The output has the input's rows and columns, in their order, and then the predictions.

monolith-torch predict run_dir=runs/a input=new.csv output=scores.csv
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from monolith_torch.cli.sections.data import DialectConfig
from monolith_torch.cli.settings import LOAD, Section
from monolith_torch.errors import InputError

logger = logging.getLogger(__name__)


@dataclass
class PredictConfig(Section, of=LOAD, only=["run_dir", "version", "trust"]):
    """The keys of `predict`.

    Attributes:
        input: The file, folder or glob to score. It needs the features' columns, and no labels.
        output: The file to write. Its suffix chooses CSV, TSV, JSON Lines or Parquet.
    """

    input: str = MISSING
    output: str = MISSING
    data: DialectConfig = field(default_factory=DialectConfig)


def run(config: PredictConfig) -> None:
    from monolith_torch.data.formats.outputs import write_tables
    from monolith_torch.data.inputs import read_inputs
    from monolith_torch.serving.load import load
    from monolith_torch.serving.unknown_ids import UnknownIds, in_words

    predictor = load(**config.arguments())
    unknown = UnknownIds(predictor.model, predictor.features)

    def scored() -> Iterator[Any]:
        blocks = read_inputs(
            config.input, predictor.features, kind=predictor.data_kind, **config.data.options()
        )
        for written, raw, encoded in blocks:
            unknown.add(raw, encoded)
            for name, column in zip(predictor.columns, predictor.predict_encoded(encoded).T, strict=True):
                if name in written.column_names:
                    raise InputError(f"{config.input} has a column {name!r} already: rename or remove it")
                written = written.append_column(name, [column])
            yield written

    print(f"{write_tables(config.output, scored()):,} predictions written to {config.output}")
    if shares := unknown.shares():
        logger.info("Unknown ids: %s", in_words(shares))
    for warning in unknown.warnings().values():
        logger.warning("%s", warning)
