"""Taking a trained model to other systems: embeddings as Parquet, and ranking models as ONNX."""

from monolith_torch.export.onnx.folder import write_onnx
from monolith_torch.export.onnx.inputs import onnx_inputs
from monolith_torch.export.vectors import write_vectors

__all__ = ["onnx_inputs", "write_onnx", "write_vectors"]
