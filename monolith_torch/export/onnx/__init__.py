"""A ranking model as ONNX: the dense network is traced, and the lookups are written as operators."""
