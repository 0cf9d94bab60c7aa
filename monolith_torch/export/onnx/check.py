"""Scoring made-up examples with an export and with its model, so that a wrong trace never gets out."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from monolith_torch.errors import InputError, first_line
from monolith_torch.export.onnx.inputs import as_arrays, id_inputs
from monolith_torch.features import Ragged
from monolith_torch.features.bags import as_bags
from monolith_torch.features.batch import Batch
from monolith_torch.features.ragged import offsets_of
from monolith_torch.models import Model
from monolith_torch.models.scoring import logits_of
from monolith_torch.serving.outputs import label_outputs

_BATCH_SIZES = (1, 64)
_TOLERANCE = 1e-4  # of a label's largest prediction: a wrong graph is off by far more, and rounding by less


@torch.no_grad()
def check_export(model: Model, file: Path) -> None:
    random, rows = np.random.default_rng(0), model.tables.rows
    known = {
        name: np.append(random.permutation(rows.store.ids(key))[:1000], 1) for name, key in rows.keys.items()
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with _as_input_error(model):
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    # The batches bring the ids of histories and statistics with them.
    plain: Any = copy.copy(model)
    plain.ids_of = lambda batch: batch.ids
    mean, deviation = model.standardize.mean.numpy(), model.standardize.variance.sqrt().numpy()
    for size in _BATCH_SIZES:
        ids = {}
        for each in id_inputs(model):
            offsets = offsets_of(random.integers(0, 3, size))
            ids[each.name] = as_bags(Ragged(random.choice(known[each.table.name], offsets[-1]), offsets))
        numbers = np.sinh(random.normal(mean, deviation, (size, len(mean))).clip(-80, 80)).astype(np.float32)
        expected = model.tasks.predict(logits_of(plain, Batch(ids, torch.from_numpy(numbers)), model.tasks))
        with _as_input_error(model):
            found = session.run(None, as_arrays(model, ids, numbers))
        for output, values in zip(label_outputs(model.tasks), found, strict=True):
            own = expected[output.label].numpy().ravel()
            gap = np.abs(values.ravel() - own).max() if values.size == own.size else np.inf
            if not gap <= _TOLERANCE * max(1, np.abs(own).max()):
                raise InputError(
                    f"the exported {type(model).__name__} differs from the model by {gap:.2g} on a batch of "
                    f"{size}. Its `forward` must not be random, keep state or use `len(batch)`"
                )


@contextmanager
def _as_input_error(model: Model) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtime's errors have no common base
        name = type(model).__name__
        raise InputError(f"ONNX Runtime cannot run the exported {name}: {first_line(error)}") from error
