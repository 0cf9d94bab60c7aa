"""The model server, and TensorFlow Serving's REST API."""
