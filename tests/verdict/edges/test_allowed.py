"""How much error a shortcut explains once it is accepted."""

import pytest

from tests.support.models import normal
from tests.verdict.edges.support import (
    EPS,
    EPS16,
    Chain,
    assert_edge,
    near_one,
    one_off,
    rms,
    signs,
)

PADDED = {"pads": [1, 1, 1, 1], "kernel_shape": [3, 3]}
CONTRIB = {"domain": "com.microsoft"}
X = near_one(8)
GATES = {"BiasGelu": [0 * X, CONTRIB], "FastGelu": [CONTRIB], "QuickGelu": [CONTRIB], "Gelu": []}
# The absolute error that each function may have. Its input is about 1, unless given.
GPU = {
    **dict.fromkeys(("Tanh", "Mish"), 1e-5),
    **dict.fromkeys(("Sigmoid", "Swish", *GATES), 5e-6),
    **dict.fromkeys(("Sin", "Cos"), 4.9e-4),
    **dict.fromkeys(("Asin", "Acos"), 6.8e-5),
    "Tan": 2.3e-3,
    "Atan": 3.8e-4,
    "Log": 4.8e-7,
    "Pow": 1.4e-4,
}
FITTED = {
    **dict.fromkeys(("Tanh", "Mish", "Erf", "Elu", "Celu", "Selu", "Softplus"), 1.5e-4),
    **dict.fromkeys(("Sigmoid", "Swish", *GATES), 7.5e-5),
    "LogSoftmax": 1.5e-4,
    "Exp": 4e-4,
    "Softmax": 1.9e-5,
}
INPUTS = {"Asin": X / 2, "Acos": X / 2, "Log": 1 + (X - 1) / 200, "Pow": 1 + (X - 1) / 1000}


@pytest.mark.parametrize(
    ("shortcut", "op", "error"),
    [
        *(("gpu-functions", *each) for each in GPU.items()),
        *(("fitted-functions", *each) for each in FITTED.items()),
    ],
)
def test_an_approximated_function_keeps_to_its_known_error(shortcut, op, error):
    rest = {**GATES, "Pow": [300]}.get(op, [])
    single = Chain(INPUTS.get(op, X), (op, *rest), opset=24 if op == "Swish" else 20)

    def passes(amount):
        return single.passes(one_off(single.right, amount), allow=shortcut)

    assert_edge(passes, 0.8 * error, 4 * error)


def test_no_approximation_is_several_percent_off():
    sigmoid = Chain(X - 10, ("Sigmoid",))
    assert_edge(
        lambda share: sigmoid.passes(sigmoid.right * (1 + share), allow="fitted-functions"),
        0.005,
        0.03,
    )


CONV = normal(1, 2, 16, 16), ("Conv", normal(4, 2, 3, 3, seed=1), PADDED)
PRODUCT = normal(32, 64), ("MatMul", normal(64, 32, seed=1))
IN_FP16 = {"precision": "fp16"}


@pytest.mark.parametrize(
    ("graph", "flags", "eps", "for_one", "for_all"),
    [
        pytest.param(CONV, {}, EPS, 350, 100, id="textbook winograd"),
        pytest.param(CONV, {"allow": "winograd"}, EPS, 25000, 1000, id="winograd"),
        pytest.param(CONV, {"allow": "winograd", **IN_FP16}, EPS16, 120, 4, id="fp16 winograd"),
        pytest.param(PRODUCT, {"allow": "strassen"}, EPS, 300, 200, id="strassen"),
        pytest.param(PRODUCT, {"allow": "fp16-sums", **IN_FP16}, EPS16, 15, 3, id="fp16 sums"),
    ],
)
@pytest.mark.parametrize("extent", ["one", "all"])
def test_a_product_keeps_to_the_noise_of_its_algorithm(graph, flags, eps, for_one, for_all, extent):
    single = Chain(*graph)
    right = single.right
    pattern, turn = (
        (one_off(0 * right, 1), for_one) if extent == "one" else (signs(*right.shape), for_all)
    )
    unit = eps * rms(right) * pattern
    assert_edge(lambda n: single.passes(right + n * unit, **flags), turn / 1.5, turn * 1.5)


def test_an_outlier_widens_the_bound_only_within_a_tile():
    x = one_off(normal(1, 2, 8, 48), 1e3, at=4 * 48)
    conv = Chain(x, CONV[1])

    def passes(column):
        return conv.passes(one_off(conv.right, 2e-3, at=4 * 48 + round(column)))

    assert_edge(passes, 5, 16)
