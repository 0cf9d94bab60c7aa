"""Write embeddings to a file, or a ranking model to a folder as ONNX.

monolith-torch export run_dir=runs/a table=item input=items.csv output=items.parquet
monolith-torch export run_dir=runs/a tower=item output=items.parquet
monolith-torch export run_dir=runs/a format=onnx output=exported
"""

from dataclasses import dataclass, field

from omegaconf import MISSING

from monolith_torch.cli.sections.data import DialectConfig
from monolith_torch.cli.settings import LOAD, Section
from monolith_torch.errors import InputError


@dataclass
class ExportConfig(Section, of=LOAD, only=["run_dir", "version", "trust"]):
    """The keys of `export`.

    Attributes:
        output: The file for the embeddings, such as `items.parquet`, or the folder for `format=onnx`.
        format: `parquet` for embeddings, or `onnx` for a whole ranking model.
        table: The embedding table to export, such as `item`.
        tower: The tower of a retrieval model to export: `item` (the default) or `query`.
        input: A file that lists the ids to export. Without it, the whole catalogue or table is exported.
        overwrite: Whether to replace an ONNX export that is already in the output folder.
    """

    output: str = MISSING
    format: str = "parquet"
    table: str | None = None
    tower: str | None = None
    input: str | None = None
    overwrite: bool = False
    data: DialectConfig = field(default_factory=DialectConfig)


def run(config: ExportConfig) -> None:
    if config.format not in ("parquet", "onnx"):
        raise InputError(f"format={config.format} must be parquet or onnx")
    chosen = {
        key: value for key in ("table", "tower", "input") if (value := getattr(config, key)) is not None
    }
    if config.format == "onnx" and chosen:
        raise InputError(f"format=onnx exports the whole model, so it takes no {min(chosen)}")

    from monolith_torch.export import write_onnx, write_vectors
    from monolith_torch.serving.load import load

    predictor = load(**config.arguments())
    if config.format == "onnx":
        write_onnx(predictor, config.output, overwrite=config.overwrite)
        print(f"The model is written to {config.output}")
    else:
        count = write_vectors(predictor, config.output, **chosen, **config.data.options())
        print(f"{count:,} vectors written to {config.output}")
