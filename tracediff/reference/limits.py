"""How much may run inside one node of the main graph. Every inner tensor is recorded."""

from __future__ import annotations

from tracediff.core.errors import OperatorError

MOST_ITERATIONS = 100_000
MOST_INNER_NODES = 2_000_000
DEEPEST_NESTING = 50


def too_many_iterations(label: str) -> OperatorError:
    return OperatorError(
        f"{label} runs for more than {MOST_ITERATIONS:,} iterations, which is the limit. "
        "Check its trip count and condition, or give the model smaller inputs."
    )


def too_many_inner_nodes(label: str) -> OperatorError:
    return OperatorError(
        f"more than {MOST_INNER_NODES:,} nodes run inside {label}, which is the limit. "
        "Give the model smaller inputs, or record the body as a model of its own."
    )


def too_deep(label: str) -> OperatorError:
    return OperatorError(
        f"bodies and functions nest more than {DEEPEST_NESTING} deep at {label}, which is the "
        "limit. Inline the functions with onnx.inliner."
    )
