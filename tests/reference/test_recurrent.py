import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reference.differential import (
    SETTINGS,
    assert_agrees_with_onnxruntime,
    assert_same,
    reference_outputs,
    tensors,
)
from tests.reference.strategies import flags, integers, one_of
from tests.support.models import normal
from tracediff.core.errors import OperatorError

# The number of gates, of activations and of states.
LAYERS = {"RNN": (1, 1, 1), "GRU": (3, 2, 1), "LSTM": (4, 3, 2)}
PLAIN = ["Relu", "Tanh", "Sigmoid", "Softsign"]
WITH_ALPHA = ["LeakyRelu", "Elu", "ThresholdedRelu"]
WITH_BOTH = ["Affine", "ScaledTanh", "HardSigmoid"]


@pytest.mark.parametrize("op", LAYERS)
@SETTINGS
@given(st.data(), integers(4, 1, 4), one_of(["forward", "reverse", "bidirectional"]))
def test_layers(op, data, counts, direction):
    (steps, batch, width, size), (gates, functions, states) = counts, LAYERS[op]
    directions = 1 + (direction == "bidirectional")

    def optional(*shape):
        return data.draw(st.none() | tensors(shape))

    inputs = [
        data.draw(tensors([steps, batch, width])),
        data.draw(tensors([directions, gates * size, width])) / 2,
        data.draw(tensors([directions, gates * size, size])) / 2,
        optional(directions, 2 * gates * size),
        data.draw(st.none() | integers(batch, 0, steps).map(np.int32)),
        *(optional(directions, batch, size) for _ in range(states)),
    ]
    attributes = {"hidden_size": size, "direction": direction}
    attributes["clip"] = data.draw(one_of([None, 0.75]))
    if op == "LSTM":
        inputs.append(optional(directions, 3 * size))
        attributes["input_forget"] = data.draw(flags)
    if op == "GRU":
        attributes["linear_before_reset"] = data.draw(flags)
    if data.draw(flags):
        # onnxruntime's RNN wants an alpha and a beta for each direction, used or not.
        choices = one_of(WITH_BOTH if op == "RNN" else PLAIN + WITH_ALPHA + WITH_BOTH)
        names = [data.draw(choices) for _ in range(functions * directions)]
        alphas = [0.3 + 0.1 * i for i, name in enumerate(names) if name not in PLAIN]
        betas = [0.6 - 0.1 * i for i, name in enumerate(names) if name in WITH_BOTH]
        attributes |= {"activations": names, "activation_alpha": alphas or None}
        attributes["activation_beta"] = betas or None
    opset = data.draw(one_of([7, 14, 22]))
    assert_agrees_with_onnxruntime(op, inputs, attributes, opset, 1 + states, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("op", LAYERS)
def test_batch_first_layout(op):
    gates, _, states = LAYERS[op]
    x, initial = normal(4, 3, 2), normal(2, 3, 5, seed=1)
    weights = [normal(2, gates * 5, 2), normal(2, gates * 5, 5), None, np.int32([4, 1, 2])]
    attributes = {"hidden_size": 5, "direction": "bidirectional"}
    y, *last = reference_outputs(op, [x, *weights, initial], attributes, outputs=1 + states)
    inputs = [x.swapaxes(0, 1), *weights, initial.swapaxes(0, 1)]
    assert_same(
        reference_outputs(op, inputs, attributes | {"layout": 1}, outputs=1 + states),
        [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)],
    )


def summing_rnn(lengths, **attributes):
    one = np.ones((1, 1, 1))
    inputs = [np.float64([1, 2, 4]).reshape(3, 1, 1), one, one, None, np.int32(lengths)]
    attributes |= {"hidden_size": 1, "activations": ["Relu"]}
    return [y.ravel().tolist() for y in reference_outputs("RNN", inputs, attributes, outputs=2)]


def test_a_sequence_stops_at_its_length():
    assert summing_rnn([2]) == [[1, 3, 0], [3]]
    assert summing_rnn([2], direction="reverse") == [[3, 2, 0], [3]]
    assert summing_rnn([3], clip=2.5) == [[1, 2.5, 2.5], [2.5]]


def test_a_length_beyond_the_sequence_is_refused():
    with pytest.raises(OperatorError, match="sequence_lens"):
        summing_rnn([4])
