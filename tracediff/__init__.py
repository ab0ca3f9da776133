"""Find the operators that an ONNX backend or a converted model gets wrong."""
