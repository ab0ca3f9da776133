"""The patched ReferenceEvaluator. Nothing outside this package uses its internals."""
