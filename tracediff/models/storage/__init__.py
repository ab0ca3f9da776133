"""How ONNX files hold weights and values."""
