"""The classifiers and regressors of ai.onnx.ml."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.reference.differential import (
    assert_agrees_with_onnxruntime,
    assert_model_agrees,
    reference_outputs,
    single_node,
)
from tests.support.models import normal
from tracediff.core.errors import OperatorError

ML = "ai.onnx.ml"
X = normal(40, 4)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
# Scores for each row, and the transform. A single score stands for two classes.
FORMS = [(1, "NONE"), (1, "LOGISTIC"), *((3, transform) for transform in TRANSFORMS)]


def floats(*shape, seed=1):
    return normal(*shape, seed=seed).ravel().tolist()


def labels(count, textual, key="classlabels_ints"):
    count = max(count, 2)
    return {"classlabels_strings": list("abcd")[:count]} if textual else {key: range(3, 3 + count)}


def agrees(op, x, attributes):
    outputs = 2 if op.endswith("Classifier") else 1
    assert_agrees_with_onnxruntime(op, [x], attributes, outputs=outputs, domain=ML, rtol=1e-4)


def forest(kind, width, offset=0.0):
    """Three trees of two levels, with every kind of branch."""
    modes = ["LEQ", "GT", "LT", "GTE", "NEQ", "EQ"]
    return {
        "nodes_treeids": np.repeat(range(3), 5).tolist(),
        "nodes_nodeids": [0, 1, 2, 3, 4] * 3,
        "nodes_truenodeids": [1, 3, 0, 0, 0] * 3,
        "nodes_falsenodeids": [2, 4, 0, 0, 0] * 3,
        "nodes_featureids": [0, 1, 2, 3, 0] * 3,
        "nodes_values": [0.0, 1.0, 0.0, 0.0, 0.0] * 3,
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 1, *[0] * 8],
        "nodes_modes": [
            mode
            for root, inner in zip(modes[::2], modes[1::2], strict=True)
            for mode in (f"BRANCH_{root}", f"BRANCH_{inner}", "LEAF", "LEAF", "LEAF")
        ],
        f"{kind}_treeids": np.repeat(range(3), 3).tolist() * width,
        f"{kind}_nodeids": [2, 3, 4] * 3 * width,
        f"{kind}_ids": np.repeat(range(width), 9).tolist(),
        f"{kind}_weights": (np.abs(normal(9 * width)) / 3 + offset).tolist(),
    }


def on_thresholds():
    x = X.round()
    x[::7, 0] = x[::5, 1] = np.nan
    return x


@pytest.mark.parametrize("textual", [False, True])
@pytest.mark.parametrize(("width", "transform"), FORMS)
def test_linear_models(width, transform, textual):
    common = {"coefficients": floats(width, 4), "intercepts": floats(width)}
    agrees("LinearRegressor", X, common | {"targets": width})
    agrees("LinearClassifier", X, common | labels(width, textual) | {"post_transform": transform})


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("classes", [2, 3, 4])
def test_support_vectors(classes, probabilities, kernel):
    pairs, counts = classes * (classes - 1) // 2, [2, 3, 1, 2][:classes]
    attributes = labels(classes, probabilities) | {
        "coefficients": floats(classes - 1, sum(counts)),
        "support_vectors": floats(sum(counts), 4, seed=2),
        "vectors_per_class": counts,
        "rho": floats(pairs, seed=3),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 2.0],
    }
    if probabilities:
        attributes |= {"prob_a": [-1.5] * pairs, "prob_b": floats(pairs, seed=4)}
    agrees("SVMClassifier", X, attributes)


@pytest.mark.parametrize("offset", [0.0, -0.2])
@pytest.mark.parametrize(("width", "transform"), FORMS)
def test_tree_classifier(width, transform, offset):
    attributes = forest("class", width, offset) | labels(width, bool(offset), "classlabels_int64s")
    attributes |= {"post_transform": transform, "base_values": [0.05] * width}
    agrees("TreeEnsembleClassifier", on_thresholds(), attributes)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_tree_regressor(transform, aggregate):
    attributes = forest("target", 2, -0.2) | {"n_targets": 2, "base_values": [0.5, -1.0]}
    attributes |= {"post_transform": transform, "aggregate_function": aggregate}
    agrees("TreeEnsembleRegressor", on_thresholds(), attributes)


def test_a_tree_may_hold_doubles():
    attributes = forest("target", 1) | {"n_targets": 1}
    for name in "nodes_values", "target_weights":
        attributes[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop(name)))
    model, feeds = single_node("TreeEnsembleRegressor", [X.astype(float)], attributes, domain=ML)
    model.opset_import[1].CopyFrom(helper.make_opsetid(ML, 3))
    assert_model_agrees(model, feeds)


def test_a_form_that_is_not_specified_is_refused():
    attributes = labels(2, False) | {"coefficients": floats(4), "post_transform": "SOFTMAX"}
    with pytest.raises(OperatorError, match="not specified"):
        reference_outputs("LinearClassifier", [X], attributes, outputs=2, domain=ML)


@pytest.mark.parametrize("x", [np.array([2, 0, 7]), np.array(["b", "z"], object)])
def test_the_first_label_encoder(x):
    model, feeds = single_node("LabelEncoder", [x], {"classes_strings": list("abc")}, domain=ML)
    model.graph.output[0].ClearField("type")
    assert_model_agrees(model, feeds)


def test_dict_vectorizer():
    model, _ = single_node("DictVectorizer", [X], {"int64_vocabulary": [1, 5, 7]}, domain=ML)
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, floats))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y0", TensorProto.FLOAT, [1, 3]))
    del model.graph.value_info[:]
    assert_model_agrees(model, {"x0": {5: 2.0, 7: 1.0}})
