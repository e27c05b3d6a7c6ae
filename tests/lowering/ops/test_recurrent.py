import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import suture
from tests.lowering.tracing.support import compare
from tests.support import normal, parse

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(op, direction="forward", given=("B", "lengths", "H", "C", "P"), **attributes):
    sides, gates = 1 + (direction == "bidirectional"), GATES[op]
    shapes = {"W": (gates * 4, 3), "R": (gates * 4, 4), "B": (gates * 8,), "H": (2, 4), "C": (2, 4), "P": (12,)}
    optional = ["B", "lengths", "H", "C", "P"][: 5 if op == "LSTM" else 3]
    inputs = ", ".join(name if name in given else '""' for name in optional)
    outputs = "y, h, c" if op == "LSTM" else "y, h"
    model = parse(
        f"g (float[n, 2, 3] x, int32[2] lengths) => ({outputs}) {{ {outputs} = {op}(x, W, R, {inputs}) }}",
        **{name: normal(sides, *shape, seed=k) / 2 for k, (name, shape) in enumerate(shapes.items())},
    )
    attributes |= {"direction": direction, "hidden_size": 4}
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in attributes.items() if item[1])
    return model


def feed(*lengths):
    return {"x": normal(max(lengths), 2, 3), "lengths": np.int32(lengths)}


def test_bidirectional_lstm_with_sequence_lengths():
    compare(recurrent("LSTM", "bidirectional"), feed(60, 17))


@pytest.mark.parametrize("linear_before_reset", [0, 1])
def test_gru_with_either_reset(linear_before_reset):
    compare(recurrent("GRU", "bidirectional", linear_before_reset=linear_before_reset), feed(5, 2))


@given(
    st.sampled_from(list(GATES)),
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.sets(st.sampled_from(["B", "lengths", "H", "C", "P"])),
    st.sampled_from([None, 0.7]),
    st.integers(0, 4),
    st.booleans(),
)
@pytest.mark.slow
def test_every_form(op, direction, given, clip, length, coupled):
    extra = {"input_forget": int(coupled)} if op == "LSTM" else {}
    compare(recurrent(op, direction, given, clip=clip, **extra), feed(4, length))


@pytest.mark.parametrize("names", [["HardSigmoid", "Softsign", "LeakyRelu"], ["Sigmoid", "ScaledTanh", "Elu"]])
def test_activations_take_their_settings_in_order(names):
    compare(recurrent("LSTM", activations=names, activation_alpha=[0.3, 0.6], activation_beta=[0.4]), feed(3, 3))


def test_a_length_past_the_input_is_an_error():
    with pytest.raises(suture.SutureError, match="sequence length 9 does not fit 3 steps"):
        suture.compile(recurrent("GRU"))({"x": normal(3, 2, 3), "lengths": np.int32([3, 9])})
