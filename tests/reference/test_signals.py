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
from tests.reference.strategies import flags, integers, one_of


@SETTINGS
@given(st.data(), shapes(2, 3, 2, 6), one_of([17, 20]), flags, flags, one_of(["f4", "f8"]))
def test_dft(data, shape, opset, inverse, onesided, dtype):
    parts = 1 + inverse if onesided else data.draw(st.integers(1, 2))
    axis = data.draw(one_of([None, 1, -2, len(shape) - 1]))
    length = data.draw(st.none() | st.integers(2, 9).map(np.int64))
    if inverse and onesided and length:
        # onnxruntime mirrors the spectrum wrongly unless it is half of that length.
        shape = [int(length) // 2 + 1] * len(shape)
    inputs = [data.draw(tensors([*shape, parts], [dtype])), length]
    attributes = {"inverse": inverse, "onesided": onesided}
    if opset == 17:
        attributes["axis"] = axis
    else:
        inputs.append(axis and np.int64(axis))
    assert_agrees_with_onnxruntime("DFT", inputs, attributes, opset, rtol=1e-4)


@SETTINGS
@given(st.data(), integers(3, 2, 8), one_of([[], [1], [2]]), flags, one_of(["f4", "f8"]))
def test_stft(data, counts, parts, onesided, dtype):
    step, length, spare = counts
    signal = data.draw(tensors([2, length + 2 * spare, *parts], [dtype]))
    window = data.draw(st.none() | tensors([length], [dtype]))
    given_length = np.int64(length) if window is None or data.draw(flags) else None
    inputs = [signal, np.int64(step), window, given_length]
    attributes = {"onesided": int(onesided and parts != [2])}
    assert_agrees_with_onnxruntime("STFT", inputs, attributes, 17, rtol=1e-4)


def test_stft_of_a_signal_without_its_last_axis():
    inputs = [np.float64([[1, 2, 4, 8]]), np.int64(2), None, np.int64(2)]
    expected = np.float64([[[[3, 0], [-1, 0]], [[12, 0], [-4, 0]]]])
    assert_same(reference_outputs("STFT", inputs), [expected])


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@SETTINGS
@given(st.integers(2, 40), flags, one_of([1, 11]), one_of([np.int32, np.int64]))
def test_windows(op, size, periodic, output_datatype, integer):
    attributes = {"periodic": periodic, "output_datatype": output_datatype}
    assert_agrees_with_onnxruntime(op, [integer(size)], attributes, 17, atol=1e-6)


@SETTINGS
@given(st.integers(1, 12), one_of([16, 50, 256]), one_of([0, 125]), one_of([3000, 3800]))
def test_mel_weight_matrix(bins, length, low, high):
    inputs = [*np.int64([bins, length, 8000]), *np.float32([low, high])]
    assert_agrees_with_onnxruntime("MelWeightMatrix", inputs, opset=17)
