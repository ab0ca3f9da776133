import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_same,
    reference_outputs,
    shapes,
    tensors,
)
from tests.reference.strategies import flags, one_of


@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@SETTINGS
@given(st.data(), shapes(2, 4), one_of(["none", "sum", "mean"]), one_of([None, 0, -1, 9]), flags)
def test_losses(op, data, shape, reduction, ignored, weighted):
    labels = data.draw(tensors([shape[0], *shape[2:]], ["i4", "i8"])) % shape[1]
    if ignored is not None:
        labels.flat[::3] = ignored
    weights = abs(data.draw(tensors([shape[1]]))) if weighted else None
    inputs = [data.draw(tensors(shape)), labels, weights]
    attributes = {"reduction": reduction, "ignore_index": ignored}
    outputs = 1 + (op == "SoftmaxCrossEntropyLoss" and data.draw(flags))
    opset = data.draw(one_of([12, 13, 22]))
    assert_agrees_with_onnxruntime(op, inputs, attributes, opset, outputs, atol=1e-5)


def test_cross_entropy_of_a_very_unlikely_label_is_finite():
    inputs = [np.float32([[0, -200]]), np.int64([1])]
    assert_same(reference_outputs("SoftmaxCrossEntropyLoss", inputs), [np.asarray(np.float32(200))])
