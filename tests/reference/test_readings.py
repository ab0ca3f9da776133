import numpy as np
import pytest

from tests.reference.differential import assert_same, reference_outputs, single_node
from tests.reference.quantised import levels, scales
from tests.support.backend import run_onnxruntime
from tests.support.models import make_model, node, normal
from tracediff.models.model import Model
from tracediff.reference.readings import other_readings


def readings_of(op, inputs, attributes, opset=20, outputs=1, domain=""):
    model, _ = single_node(op, inputs, attributes, opset, outputs, domain)
    return list(other_readings(Model.from_proto(model).nodes[0], inputs, opset))


def row(*values, dtype="f4"):
    return np.array([[values]], dtype)


ONE = np.ones((1, 1, 1), "f4")
CASES = {
    "overhang": (
        ("AveragePool", [row(1, 3, 8, dtype="f2")]),
        {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1},
        (20, [2, 8], [2, 4]),
    ),
    "VALID": (
        ("MaxPool", [row(1, 3, 8)]),
        {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "auto_pad": "VALID"},
        (20, [3, 8], [3]),
    ),
    "crops": (
        ("LpPool", [row(1, 2, 3)]),
        {"kernel_shape": [1], "strides": [3], "auto_pad": "SAME_UPPER"},
        (20, [1], [2]),
    ),
    "NaN": (("MaxPool", [row(1, np.nan)]), {"kernel_shape": [2]}, (20, [np.nan], [1])),
    "odd padding": (
        ("ConvTranspose", [row(1, 2), row(1, 10)]),
        {"output_shape": [2]},
        (10, [12, 20], [1, 12]),
    ),
    "float64": (
        ("Resize", [np.arange(14, dtype="f4"), None, None, np.array([2])]),
        {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"},
        (20, [0, 6], [0, 7]),
    ),
    "rounded": (
        ("Resize", [np.uint8([0, 1]), None, np.float32([2])]),
        {"mode": "linear"},
        (20, [0, 0, 0, 1], [0, 0, 1, 1]),
    ),
    "shrinking": (("Resize", [row(1, 2, 3, 4), np.float32([1, 1, 0.6])]), {}, (10, [1, 3], [1, 2])),
    "region": (
        ("Resize", [np.float32([0, 1, 2, 3]), np.float32([0, 0.5]), np.float32([1])]),
        {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"},
        (20, [0, 0.5, 1, 1.5], [0, 1.5]),
    ),
    "corners": (
        ("RoiAlign", [np.full((1, 1, 2, 2), 4, "f4"), np.float32([[0, 0, 1, 1]]), np.array([0])]),
        {"mode": "max"},
        (10, [1], [4]),
    ),
    "cell state": (
        (
            "LSTM",
            [ONE, np.ones((1, 4, 1), "f4"), np.zeros((1, 4, 1), "f4"), None, None, None, 9 * ONE],
        ),
        {"hidden_size": 1, "clip": 2.0, "activations": ["Relu"] * 3},
        (20, [10], [2]),
    ),
}


@pytest.mark.parametrize("words", CASES)
def test_both_readings(words):
    (op, inputs), attributes, (opset, ours, other) = CASES[words]
    (y,) = reference_outputs(op, inputs, attributes, opset)
    ((z,),) = [z for sentence, z in readings_of(op, inputs, attributes, opset) if words in sentence]
    assert_same([y.ravel(), z.ravel()], [np.array(v, inputs[0].dtype) for v in (ours, other)])


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Relu", {}),
        ("AveragePool", {"kernel_shape": [2], "count_include_pad": 1, "pads": [1, 1]}),
        ("AveragePool", {"kernel_shape": [2], "ceil_mode": 1}),
        ("MaxPool", {"kernel_shape": [2], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_a_clear_specification_has_no_other_reading(op, attributes):
    assert readings_of(op, [row(1, 2, 3)], attributes) == []


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block_size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize(("rows", "depth"), [(1, 512), (1, 300), (37, 512), (37, 77)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_int8_activations_are_onnxruntimes(bits, block_size, rows, depth, symmetric):
    groups = -(-depth // block_size)
    weights = {
        "b": levels(0, (19, groups, block_size * bits // 8), np.uint8),
        "scales": scales(1, (19, groups)),
    }
    if not symmetric:
        weights["zero_points"] = levels(2, (19, -(-groups * bits // 8)), np.uint8)
    feeds = {"a": normal(2, rows, depth)}
    feeds["a"][0, 0, :block_size] = 0
    attributes = {"K": depth, "N": 19, "bits": bits, "block_size": block_size, "accuracy_level": 4}
    product = node("MatMulNBits", ["a", *weights], ["y"], domain="com.microsoft", **attributes)
    model = make_model([product], feeds, None, weights, 21, ["com.microsoft"])
    inputs = [feeds["a"], *weights.values()]
    sentence, (y,) = next(other_readings(Model.from_proto(model).nodes[0], inputs, 1))
    assert "int8" in sentence
    assert_same(y, run_onnxruntime(model, feeds)["y"], rtol=3e-6)


@pytest.mark.parametrize(
    ("level", "results"), [(0, []), (1, []), (2, [257]), (3, [256, 257]), (4, [256.99, 256, 257])]
)
def test_an_accuracy_level_allows_the_finer_ones(level, results):
    inputs = [np.float32([[256.99]]), np.full((1, 1, 8), 9, np.uint8), np.float32([1])]
    attributes = {"K": 1, "N": 1, "block_size": 16, "accuracy_level": level}
    found = readings_of("MatMulNBits", inputs, attributes, domain="com.microsoft")
    assert [y.item() for _, (y,) in found] == pytest.approx(results)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize(("causal", "masked"), [(1, False), (0, True), (1, True)])
def test_masked_scores_as_onnxruntime_gives_them(causal, masked, dtype):
    mask = np.array([[1, 0, 1], [0, 1, 0], [1, 1, 1]], bool) if masked else None
    inputs = [*normal(3, 1, 2, 3, 4, dtype=dtype), mask]
    attributes = {"is_causal": causal, "qk_matmul_output_mode": 2}
    model, feeds = single_node("Attention", inputs, attributes, 23, 4)
    for index in 1, 2:
        model.graph.node[0].output[index] = ""
        del model.graph.output[1]
    ((_, outputs),) = other_readings(Model.from_proto(model).nodes[0], list(feeds.values()), 23)
    assert_same(outputs[3], run_onnxruntime(model, feeds)["y3"], atol=1e-2)


def test_a_wide_rotary_cache_may_be_read_by_its_rows():
    x, positions, caches = normal(2, 3, 32), np.array([2]), normal(2, 9, 8)
    attributes = {"rotary_embedding_dim": 8, "num_heads": 2}
    ((_, outputs),) = readings_of(
        "RotaryEmbedding", [x, positions, *caches], attributes, domain="com.microsoft"
    )
    narrow, feeds = single_node(
        "RotaryEmbedding",
        [x, positions, *caches[..., :4].copy()],
        attributes,
        domain="com.microsoft",
    )
    assert_same(outputs[0], run_onnxruntime(narrow, feeds)["y0"])
