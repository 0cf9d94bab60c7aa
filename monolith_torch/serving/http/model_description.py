"""A model's status and metadata, as TensorFlow Serving writes its messages: with 64-bit integers as text."""

from collections.abc import Sequence
from typing import Any

from monolith_torch.features import Features
from monolith_torch.serving.outputs import LabelOutput
from monolith_torch.serving.predictor import Predictor


def status(version: int) -> dict[str, Any]:
    fine = {"error_code": "OK", "error_message": ""}
    return {"model_version_status": [{"version": str(version), "state": "AVAILABLE", "status": fine}]}


def metadata(name: str, version: int, predictor: Predictor) -> dict[str, Any]:
    features = predictor.features
    inputs = {column: _input(column, features) for column in features.columns}
    # Not among `inputs`: a client that sent a placeholder for each would replace the stored history.
    optional = {
        column: _input(column, features)
        for column in features.readable_columns(labelled=False)
        if column not in inputs
    }
    outputs = {
        each.name: _tensor(each.name, "DT_FLOAT", [len(each.classes)] if each.classes else [])
        for each in predictor.outputs
    }
    signature = {"inputs": inputs, "outputs": outputs, "method_name": "tensorflow/serving/predict"}
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
        **({"optional_inputs": optional} if optional else {}),
        **named_classes(predictor.outputs),
    }


def named_classes(outputs: Sequence[LabelOutput]) -> dict[str, Any]:
    """The field that says what the entries of each list of predictions are, if there is such a list."""
    classes = {output.name: output.classes for output in outputs if output.classes}
    return {"classes": classes} if classes else {}


def _input(column: str, features: Features) -> dict[str, Any]:
    # A string holds any id exactly, and a double is as precise as a bucket's boundary.
    dtype = "DT_STRING" if column in features.id_columns else "DT_DOUBLE"
    return _tensor(column, dtype, [-1] if column in features.delimiters else [])


def _tensor(name: str, dtype: str, row_shape: list[int]) -> dict[str, Any]:
    shape = {"dim": [{"size": str(size), "name": ""} for size in (-1, *row_shape)], "unknown_rank": False}
    return {"dtype": dtype, "tensor_shape": shape, "name": f"{name}:0"}
