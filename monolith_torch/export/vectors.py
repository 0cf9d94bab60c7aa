"""Writing embeddings to a file, under the ids as the user spells them."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.data.formats.outputs import write_tables
from monolith_torch.errors import InputError
from monolith_torch.export.table_vectors import table_vectors, tables_of
from monolith_torch.export.tower_vectors import tower_vectors
from monolith_torch.export.wanted import InputRows
from monolith_torch.io import Location
from monolith_torch.serving.predictor import Predictor

logger = logging.getLogger(__name__)

_VECTOR = "vector"


def write_vectors(
    predictor: Predictor,
    output: Location,
    *,
    table: str | None = None,
    tower: str | None = None,
    input: Any = None,
    **options: Any,
) -> int:
    """Write the embeddings of a table, or the output of a retrieval model's tower, to a file.

    The file has a row for each distinct id: the id as the data spells it, and `vector`, a list of float32.
    Ids that the model knows nothing about are left out, with a warning.

    Args:
        predictor: A model from `mt.load`.
        output: The file to write. Its suffix chooses Parquet, JSON Lines, CSV or TSV.
        table: The embedding table to export, such as `item`.
        tower: The tower of a retrieval model to export: `item` (the default) or `query`. The dot product of
            a query's vector and an item's is the score that `recommend` gives.
        input: A file that lists the ids to export. Without it, the whole catalogue or table is exported.
            In Python it may also be a DataFrame or a mapping of columns.
        **options: How the input file is written, as for `mt.data.files`.

    Returns:
        The number of rows written.

    Raises:
        InputError: If there is no such table or tower, if the model knows none of the ids, or if the ids
            are hashes of text and no `input` spells them out.
    """
    if table is not None and tower is not None:
        raise InputError("export takes either table or tower, not both")
    if table is None and tower is None and not predictor.features.sides:
        names = ", ".join(tables_of(predictor.model)) or "none"
        raise InputError(f"name a table to export, or set format=onnx; the model's tables are {names}")
    rows = None if input is None else InputRows(input, predictor.data_kind, options)
    if rows and rows.includes(output):
        raise InputError(f"output={os.fspath(output)} would replace the input: name another file")
    parts = (
        tower_vectors(predictor, tower or "item", rows)
        if table is None
        else table_vectors(predictor, table, rows)
    )

    def tables() -> Iterator[pa.Table]:
        known, unknown, example = 0, 0, ""
        for keys, vectors, are_known in parts:
            if not (example or are_known.all()):
                example = ", ".join(repr(column[int(are_known.argmin())].as_py()) for column in keys.columns)
            known, unknown = known + are_known.sum(), unknown + (~are_known).sum()
            values = pa.array(vectors[are_known].astype(np.float32, copy=False).ravel())
            names = [f"input_{name}" if name == _VECTOR else name for name in keys.column_names]
            lists = pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])
            yield keys.rename_columns(names).filter(are_known).append_column(_VECTOR, lists)
        if not known:
            cause = f"the model knows none of the ids, such as {example}" if unknown else "there are no ids"
            raise InputError(f"nothing to export: {cause}")
        if unknown:
            counts = f"{unknown:,} of {known + unknown:,}"
            logger.warning("%s ids are unknown to the model, such as %s, and are left out.", counts, example)

    return write_tables(output, tables())
