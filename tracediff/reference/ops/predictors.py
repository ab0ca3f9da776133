"""The linear models, support vector classifier and older tree ensembles of ai.onnx.ml.

The specification does not say how one score becomes those of two classes. There, these follow
onnxruntime for the forms that converters write, and refuse the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.ops.activations import sigmoid
from tracediff.reference.ops.classical import ML
from tracediff.reference.ops.softmax import softmax
from tracediff.reference.registry import operator

Floats = Sequence[float]

_BRANCHES = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Array, *, coefficients: Floats, intercepts: Floats = (0,), post_transform: str, **_: Any
) -> Array:
    return _transformed(_linear(x, coefficients, intercepts), post_transform)


@operator("LinearClassifier", domain=ML)
def linear_classifier(
    x: Array, *, coefficients: Floats, intercepts: Floats = (0,), post_transform: str, **rest: Any
) -> tuple[Array, Array]:
    scores, labels = _linear(x, coefficients, intercepts), _labels(rest)
    if scores.shape[1] == len(labels):
        return labels[scores.argmax(1)], _transformed(scores, post_transform)
    return labels[(scores[:, 0] > 0) * 1], _two_classes(scores, post_transform, shares=True)


@operator("SVMClassifier", domain=ML)
def svm_classifier(
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_type: str,
    post_transform: str,
    kernel_params: Floats = (0, 0, 0),
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    **rest: Any,
) -> tuple[Array, Array]:
    """Each pair of classes has a score, and votes for its first class if that is positive."""
    labels = _labels(rest)
    if not support_vectors:
        scores = _linear(x, coefficients, rho)
        return labels[scores.argmax(1)], _transformed(scores, post_transform)
    kernel = _svm_kernel(x, support_vectors, kernel_type, *kernel_params)
    weights = np.reshape(coefficients, (len(labels) - 1, -1))
    owner = np.repeat(range(len(labels)), vectors_per_class)
    first, second = np.triu_indices(len(labels), 1)
    of_first, of_second = owner == first[:, None], owner == second[:, None]
    scores = kernel @ (weights[second - 1] * of_first + weights[first] * of_second).T + rho
    winners = np.where(scores > 0, first, second)
    label = labels[np.eye(len(labels))[winners].sum(1).argmax(1)]
    if prob_a:
        odds = np.zeros((len(scores), len(labels), len(labels)))
        odds[:, first, second] = sigmoid(-(scores * prob_a + prob_b)).clip(1e-7, 1 - 1e-7)
        odds[:, second, first] = 1 - odds[:, first, second]
        scores = _coupled(odds)
    elif len(labels) == 2:
        return label, _two_classes(scores, post_transform, shares=False)
    return label, _transformed(scores, post_transform)


@operator("TreeEnsembleRegressor", domain=ML)
def tree_regressor(x: Array, *, n_targets: int, post_transform: str, **forest: Any) -> Array:
    return _transformed(_forest_scores(x, "target", n_targets, forest), post_transform)


@operator("TreeEnsembleClassifier", domain=ML)
def tree_classifier(x: Array, *, post_transform: str, **forest: Any) -> tuple[Array, Array]:
    labels, scored = _labels(forest), sorted(set(forest["class_ids"]))
    scores = _forest_scores(x, "class", len(labels), forest)
    if len(labels) != 2 or len(scored) != 1:
        return labels[scores.argmax(1)], _transformed(scores, post_transform)
    # With no negative weight the score is a probability, and otherwise a margin.
    scores, shares = scores[:, scored], _numbers(forest, "class_weights").min() >= 0
    label = labels[(scores[:, 0] > (0.5 if shares else 0)) * 1]
    return label, _two_classes(scores, post_transform, shares)


def _linear(x: Array, coefficients: Floats, intercepts: Floats) -> Array:
    rows = np.atleast_2d(x).astype(np.float64)
    return rows @ np.reshape(coefficients, (-1, rows.shape[1])).T + intercepts


def _labels(attributes: dict[str, Any]) -> Array:
    numbers = attributes.get("classlabels_ints") or attributes.get("classlabels_int64s")
    return np.array(numbers or attributes["classlabels_strings"], np.int64 if numbers else object)


def _transformed(scores: Array, transform: str) -> Array:
    if transform == "PROBIT":
        from scipy import special

        return np.asarray(special.ndtri(scores))
    if transform == "SOFTMAX_ZERO":
        return np.where(scores == 0, 0, softmax(np.where(scores == 0, -np.inf, scores)))
    return {"NONE": np.asarray, "LOGISTIC": sigmoid, "SOFTMAX": softmax}[transform](scores)  # type: ignore[operator]


def _two_classes(scores: Array, transform: str, shares: bool) -> Array:
    if transform not in ("NONE", "LOGISTIC"):
        raise NotImplementedError(f"{transform} of one score for two classes is not specified")
    other = 1 - scores if shares and transform == "NONE" else -scores
    return _transformed(np.hstack([other, scores]), transform)


def _svm_kernel(
    x: Array, vectors: Floats, kind: str, gamma: float, offset: float, degree: float
) -> Array:
    products = _linear(x, vectors, [0])
    if kind == "RBF":
        own = np.square(x, dtype=np.float64).sum(-1, keepdims=True)
        theirs = np.square(vectors, dtype=np.float64).reshape(products.shape[1], -1).sum(1)
        return np.exp(-gamma * (own - 2 * products + theirs))
    if kind == "LINEAR":
        return products
    scaled = gamma * products + offset
    return {"POLY": scaled**degree, "SIGMOID": np.tanh(scaled)}[kind]


def _coupled(odds: Array) -> Array:
    """Class probabilities from those of the pairs, by Wu, Lin and Weng's second method.

    It stops as early as LIBSVM does, since an exact solution differs in the third digit.
    """
    rows, count = odds.shape[:2]
    q = np.eye(count) * np.square(odds).sum(1, keepdims=True) - odds * odds.mT
    p = np.full((rows, count), 1 / count)

    def gaps() -> Array:
        qp = np.einsum("rij,rj->ri", q, p)
        return (p * qp).sum(1, keepdims=True) - qp

    for _ in range(100):
        unsettled = np.abs(gaps()).max(1) >= 0.005 / count
        if not unsettled.any():
            break
        for index in range(count):
            p[:, index] += unsettled * gaps()[:, index] / q[:, index, index]
            p /= p.sum(1, keepdims=True)
    return p


def _forest_scores(x: Array, kind: str, width: int, forest: dict[str, Any]) -> Array:
    """`kind` begins the names of the attributes that describe the leaves."""
    keys = zip(forest["nodes_treeids"], forest["nodes_nodeids"], strict=True)
    index = {key: position for position, key in enumerate(keys)}
    leaves = zip(forest[f"{kind}_treeids"], forest[f"{kind}_nodeids"], strict=True)
    places = [index[leaf] for leaf in leaves], forest[f"{kind}_ids"]
    weights, given = np.zeros((len(index), width)), np.zeros((len(index), width), bool)
    np.add.at(weights, places, _numbers(forest, f"{kind}_weights"))
    given[places] = True
    reached = _leaves_reached(np.atleast_2d(x), index, forest)
    aggregate = forest.get("aggregate_function", "SUM")
    if aggregate in ("MIN", "MAX"):
        best = np.fmin if aggregate == "MIN" else np.fmax
        scores = np.nan_to_num(best.reduce(np.where(given, weights, np.nan)[reached], 1))
    else:
        scores = weights[reached].sum(1) / {"SUM": 1, "AVERAGE": reached.shape[1]}[aggregate]
    return scores + _numbers(forest, "base_values")


def _leaves_reached(x: Array, index: dict[tuple[int, int], int], forest: dict[str, Any]) -> Array:
    """For each row and tree. All of them descend a level at a time."""
    trees, modes = forest["nodes_treeids"], np.array(forest["nodes_modes"])
    children = np.array(
        [
            [index.get(key, -1) for key in zip(trees, forest[side], strict=True)]
            for side in ("nodes_falsenodeids", "nodes_truenodeids")
        ]
    )
    features, limits = np.array(forest["nodes_featureids"]), _numbers(forest, "nodes_values")
    takes_nan = np.array(forest.get("nodes_missing_value_tracks_true") or [0] * len(trees), bool)
    is_branch = modes != "LEAF"
    roots = np.setdiff1d(range(len(trees)), children[:, is_branch])
    if len(roots) != len(set(trees)) or (children[:, is_branch] < 0).any():
        raise ValueError("its nodes do not form one tree for each id")
    reached = np.tile(roots, (len(x), 1))
    for _ in trees:
        rows, columns = np.nonzero(is_branch[reached])
        if not rows.size:
            return reached
        nodes = reached[rows, columns]
        values, mode = x[rows, features[nodes]], modes[nodes]
        taken = np.isnan(values) & takes_nan[nodes]
        for name, holds in _BRANCHES.items():
            taken |= (mode == name) & holds(values, limits[nodes])
        reached[rows, columns] = children[taken * 1, nodes]
    raise ValueError("one of its trees has a cycle")


def _numbers(forest: dict[str, Any], name: str) -> Array:
    return np.ravel(forest.get(f"{name}_as_tensor", forest.get(name) or 0)).astype(np.float64)
