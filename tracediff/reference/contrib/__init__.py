"""The operators that onnxruntime adds to optimised and quantised models."""
