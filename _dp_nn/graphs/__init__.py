"""ONNX graphs as pure JAX functions."""
