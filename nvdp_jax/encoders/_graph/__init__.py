"""Any other text encoder, as a frozen ONNX graph."""
