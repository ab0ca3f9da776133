"""The expected values, from onnx's ReferenceEvaluator, patched. Start with evaluator.py."""
