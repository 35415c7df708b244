"""What the cases do not show about LSTM, RNN and SVDF: plans, refusals, and the whole range of the gates."""

from dataclasses import replace

import numpy as np
import pytest

from cases.base import Recipe
from cases.recurrent import basic_specs, lstm, rnn, sequences, svdf
from support import allocated, assert_matches, oracle, ours, plan_of, portable_gpu
from tflrun.errors import OperatorError
from tools.builder import const, pack


def built(function, kind, shape, *arguments, **options):
    r = Recipe(0)
    return r.model(function(r, kind, sequences(r, kind, shape), *arguments, **options))


@pytest.mark.parametrize("kind", ["float32", "hybrid", "int8"])
def test_a_longer_sequence_takes_no_more_steps(kind):
    short, long = (plan_of(pack(built(lstm, kind, (1, steps, 8), 16))) for steps in (2, 500))
    assert len(long.specs) <= len(short.specs)


@pytest.mark.parametrize(("kind", "as_gpu"), [("float32", True), ("hybrid", True), ("int8", True), ("float32", False)])
def test_a_state_beyond_local_memory_runs_on_opencl(kind, as_gpu, device):
    r = Recipe(0)
    content = r.finish(lstm(r, kind, sequences(r, kind, (2, 3, 4)), 400, {"peepholes": True, "outputs": 12}, True))
    small = device.assuming(replace((portable_gpu(device) if as_gpu else device).caps, local_bytes=8192))
    assert any("#define SPILLED 1" in spec.source for spec in plan_of(content, small.caps).specs)
    assert_matches(ours(content, r.feed, small), oracle(content, r.feed))


def test_every_gate_value_gives_litert_s_integers():
    """The gates are the bias plus the sample's number, so that each of the 65,536 values meets both functions."""
    r, cells = Recipe(0), 256
    x, hidden, cell = basic_specs("uint8", 256, 1, cells)
    inputs = r.given(x, np.arange(256)), r.given(hidden)
    weights = const(np.eye(1, 1 + cells).repeat(4 * cells, axis=0), "uint8", scale=2.0**-5)
    biases = const(np.tile(256 * np.arange(-128, 128) + 128, 4), scale=2.0**-12)
    outputs = r.op("LSTM", [*inputs, weights, biases, r.given(cell)], [hidden.like(), cell.like()] * 2, kernel_type=1)
    content = r.finish(outputs)
    expected = oracle(content, r.feed)
    assert len(np.unique(expected[3])) == 1 << 16
    assert_matches(ours(content, r.feed, "numpy"), expected)


def without(position):
    def change(graph):
        graph.operators[0].inputs[position] = -1

    return change


def altered(position, **fields):
    def change(graph):
        tensor = graph.tensors[graph.operators[0].inputs[position]]
        for name, value in fields.items():
            setattr(tensor.quantization if name == "scale" else tensor, name, value)

    return change


@pytest.mark.parametrize("kind", ["hybrid", "int8"])
def test_weights_with_the_scale_0_equal_litert(kind, backend):
    r = Recipe(0)
    model = r.model(lstm(r, kind, sequences(r, kind, (2, 3, 4)), 6))
    for position in (3, 6):
        altered(position, scale=[0.0])(model.subgraphs[0])
    assert_matches(ours(pack(model), r.feed, backend), oracle(pack(model), r.feed))


def option(name, value):
    return lambda graph: setattr(graph.operators[0].builtinOptions, name, value)


def intermediates(count):
    return lambda graph: setattr(graph.operators[0], "intermediates", (graph.operators[0].intermediates * 3)[:count])


FULL = (lstm, (2, 3, 4), 6, {"peepholes": True, "outputs": 5}, True)
MEMORY = (svdf, (2, 4), 6, 3)


@pytest.mark.parametrize(
    ("layer", "kind", "change", "message"),
    [
        (FULL, "float32", without(3), "its input 3 is missing"),
        (FULL, "float32", without(5), "its input 5 is missing"),
        (FULL, "float32", without(10), "only some gates have peepholes"),
        (FULL, "float32", without(22), "only some gates have layer normalisation"),
        (FULL, "float32", without(16), r"must be float32\[6, 6\], not float32\[6, 5\]"),
        (FULL, "float32", altered(0, shape=[2, 12]), "must have 3 dimensions"),
        (FULL, "float32", altered(2, shape=[4, 6]), r"must be float32\[6, 4\]"),
        (FULL, "float32", altered(6, shape=[30]), "diagonal weights for only some gates"),
        (FULL, "float32", altered(19, shape=[1, 6]), r"must be float32\[2, 6\]"),
        (FULL, "float32", option("cellClip", -1.0), "cell_clip must not be negative"),
        (FULL, "hybrid", altered(7, scale=[-1.0]), "has the scale -1"),
        (FULL, "int8", altered(19, scale=[0.001]), "must be a power of two"),
        (FULL, "int8", altered(0, scale=[3e38]), "too large"),
        (FULL, "int8", intermediates(4), "4 intermediate tensors instead of 5"),
        (FULL, "int8", intermediates(12), "8-bit gates"),
        ((rnn, (2, 4), 6), "float32", altered(2, shape=[4, 9]), r"must be float32\[6, 6\]"),
        (MEMORY, "float32", option("rank", 4), "the rank 4 does not divide the 6 filters"),
        (MEMORY, "float32", altered(4, shape=[2, 17]), r"must be float32\[2, 18\]"),
        (MEMORY, "int8", option("fusedActivationFunction", 0), "must be RELU"),
    ],
)
def test_a_malformed_layer_is_refused(layer, kind, change, message):
    model = built(layer[0], kind, *layer[1:])
    change(model.subgraphs[0])
    with pytest.raises(OperatorError, match=message):
        allocated(pack(model), "numpy")
