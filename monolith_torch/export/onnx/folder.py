"""The folder of an ONNX export."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monolith_torch.errors import InputError
from monolith_torch.export.onnx.dense import dense_graph
from monolith_torch.export.onnx.inputs import NO_ID, id_inputs, ranking_model
from monolith_torch.export.onnx.tables import TABLE_FILE, TableFiles, write_table
from monolith_torch.extras import needs_extra
from monolith_torch.io import Location, StoragePath
from monolith_torch.models import Model
from monolith_torch.nn.devices import device_of
from monolith_torch.serving.outputs import label_outputs
from monolith_torch.serving.predictor import Predictor

_FORMAT = 1
_TABLES = "tables"
# In the order of writing. Until the last is there, no runtime can open a mix of two exports.
_DESCRIPTION, _DENSE, _MODEL = _FILES = ("model.json", "dense.onnx", "model.onnx")


def write_onnx(predictor: Predictor, output: Location, *, overwrite: bool = False) -> None:
    """Write a ranking model, with its tables, as ONNX.

    The folder gets `model.onnx`, which takes ids and numeric features; `dense.onnx`, which takes embeddings
    instead of ids; `tables/`; and `model.json`, which describes them. ONNX Runtime first checks that the
    export predicts what the model does. This needs the `onnx` extra.

    Args:
        predictor: A model from `mt.load`, on the CPU.
        output: The folder to write.
        overwrite: Whether to replace an ONNX export that is already in the output folder.

    Raises:
        InputError: If the model is a retrieval model, is no `mt.models.Model`, has hashed tables or cannot be
            traced, or if the folder already holds an export.
    """
    model, target = ranking_model(predictor.model), StoragePath(output)
    if device_of(model).type != "cpu" or model.training:
        raise InputError("export the model as mt.load gives it: on the CPU, and in eval mode")
    if target.is_file():
        raise InputError(f"{target} is a file, and an ONNX export is a folder")
    if not overwrite and any((target / name).exists() for name in _FILES):
        raise InputError(f"{target} already holds an export: name another folder, or set overwrite=true")
    with needs_extra("onnx", "format=onnx"):
        import onnx
        import onnxscript  # noqa: F401  # torch's exporter imports it later

        from monolith_torch.export.onnx.check import check_export
        from monolith_torch.export.onnx.lookup import with_lookups

    with tempfile.TemporaryDirectory(prefix="monolith-torch-") as scratch:
        draft, rows, inputs = Path(scratch), model.tables.rows, id_inputs(model)
        (draft / _TABLES).mkdir()
        tables = {
            name: write_table(rows, name, draft, f"{_TABLES}/{n}") for n, name in enumerate(rows.configs)
        }
        dense = dense_graph(model, inputs)
        onnx.save(dense, draft / _DENSE)
        onnx.save(with_lookups(dense, inputs, tables), draft / _MODEL)
        description = json.dumps(_description(model, tables), indent=2, ensure_ascii=False)
        (draft / _DESCRIPTION).write_text(description + "\n", encoding="utf-8")
        check_export(model, draft / _MODEL)

        for name in reversed(_FILES):
            (target / name).remove()
        for name in filter(TABLE_FILE.fullmatch, (target / _TABLES).entries()):
            (target / _TABLES / name).remove()
        for name in (*(files.path(array) for files in tables.values() for array in files.arrays), *_FILES):
            with (draft / name).open("rb") as file:
                (target / name).upload(file)


def _description(model: Model, tables: Mapping[str, TableFiles]) -> dict[str, Any]:
    configs = model.tables.rows.configs
    return {
        "format": _FORMAT,
        "no_id": NO_ID,
        "ids": {
            each.name: {"table": each.table.name, "pooling": each.pooling, "length": each.length}
            for each in id_inputs(model)
        },
        "numbers": {spec.name: spec.size for spec in model.features.numbers},
        "outputs": {e.name: {"label": e.label, "classes": e.classes} for e in label_outputs(model.tasks)},
        "tables": {
            name: {
                "count": files.count,
                "dim": files.dim,
                "segments": {segment.name: segment.dim for segment in configs[name].segments},
                "padding_idx": configs[name].padding_idx,
                "ids": files.path("ids"),
                "rows": files.path("rows"),
            }
            for name, files in tables.items()
        },
        "features": model.features.to_json(),
    }
