"""A model's status and metadata, as TensorFlow Serving writes its messages: with 64-bit integers as text."""

from typing import Any

from monolith_torch.features import Features
from monolith_torch.serving.http.query import output_names


def status(version: int) -> dict[str, Any]:
    fine = {"error_code": "OK", "error_message": ""}
    return {"model_version_status": [{"version": str(version), "state": "AVAILABLE", "status": fine}]}


def metadata(name: str, version: int, features: Features) -> dict[str, Any]:
    # Text holds any id exactly, and a double any number that a bucket's boundary tells apart.
    inputs = {
        column: _tensor(
            column,
            "DT_STRING" if column in features.id_columns else "DT_DOUBLE",
            rank=2 if column in features.delimiters else 1,
        )
        for column in features.columns
    }
    outputs = {output: _tensor(output, "DT_FLOAT", rank=1) for output in output_names(features)}
    signature = {"inputs": inputs, "outputs": outputs, "method_name": "tensorflow/serving/predict"}
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
    }


def _tensor(name: str, dtype: str, rank: int) -> dict[str, Any]:
    shape = {"dim": [{"size": "-1", "name": ""}] * rank, "unknown_rank": False}
    return {"dtype": dtype, "tensor_shape": shape, "name": f"{name}:0"}
