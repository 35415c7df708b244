"""What the conformance cases cannot show of elementwise operators and reductions: refusals, faults, LiteRT's bugs."""

from dataclasses import replace

import numpy as np
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from support import allocated, assert_matches, graph_of, litert_interpreter, ours
from tflrun.perf.timing import caller
from tflrun.verify import litert_bugs
from tools.builder import Tensor, const

INT8, INT16 = Tensor("int8", (2, 4), 0.1), Tensor("int16", (2, 4), 0.001)
FLOATS = Tensor("float32", (2, 4))


def run(device, name, inputs, output=None, **options):
    """`inputs` has tensors, or pairs of a tensor and its data."""
    r = Recipe(0)
    indices = [r.given(*x) if isinstance(x, tuple) else x if x.data is not None else r.given(x) for x in inputs]
    return ours(r.finish(r.op(name, indices, output, **options)), r.feed, device)[0]


REFUSED = [
    ("ADD", [INT16, INT16], INT16.like(zero=3), {}, "zero point 0"),
    ("ADD", [Tensor("int16", (4,), 2**-8)] * 2, INT16.like(scale=2**-9), {}, "pot_scale_int16"),
    ("ADD", [INT8, Tensor("float32", (4,), 0.1)], None, {}, "must hold integers"),
    ("SUB", [Tensor("int16", (4,))] * 2, None, {}, "no scale"),
    ("MUL", [FLOATS, FLOATS], INT8, {}, "its output int8"),
    ("MUL", [(Tensor("complex64", (2,)), [1, 1j])] * 2, None, {"fused_activation_function": "RELU"}, "no RELU"),
    ("ADD_N", [FLOATS, Tensor("float32", (4,))], None, {}, "differ"),
    ("TANH", [INT16], INT16.like(), {}, "1/32768"),
    ("PRELU", [INT16, INT16], None, {}, "alpha must be int8"),
    ("LEAKY_RELU", [INT8], None, {"alpha": np.nan}, "alpha is nan"),
    ("LOG_SOFTMAX", [INT8], None, {}, "scale 1/16"),
    ("L2_NORMALIZATION", [INT8], None, {}, "scale 1/128"),
    ("L2_NORMALIZATION", [FLOATS], None, {"fused_activation_function": "RELU"}, "fused activation"),
    ("LOCAL_RESPONSE_NORMALIZATION", [Tensor("float32", (1, 1, 1, 4))], None, {"radius": -1}, "radius"),
    ("REDUCE_MAX", [INT8, const([1])], INT8.like(scale=0.2), {}, "quantised alike"),
    ("REDUCE_PROD", [Tensor("uint8", (4,), 0.1), const([0])], None, {}, "int8 or int16"),
    ("BUCKETIZE", [FLOATS], Tensor("int32"), {"boundaries": [2, 1]}, "must rise"),
    ("FAKE_QUANT", [FLOATS], None, {"min": 1, "max": 1, "num_bits": 8}, "empty"),
    ("FAKE_QUANT", [FLOATS], None, {"min": 0, "max": 1, "num_bits": 8, "narrow_range": True}, "narrow_range"),
    ("BITCAST", [INT16], Tensor("int32"), {}, "length 2"),
    ("RFFT2D", [FLOATS, const([2, 6])], Tensor("complex64"), {}, "powers of two"),
    ("RANDOM_UNIFORM", [const([2, -1])], Tensor(), {}, "not possible"),
    ("MULTINOMIAL", [FLOATS, const(-1)], Tensor("int32"), {}, "samples"),
]


@pytest.mark.parametrize(("name", "inputs", "output", "options", "cause"), REFUSED, ids=[row[0] for row in REFUSED])
def test_a_malformed_operator_is_refused(name, inputs, output, options, cause):
    with pytest.raises(tflrun.Error, match=f"{name}.*{cause}"):
        run("numpy", name, inputs, output, **options)


FAULTS = [
    ("RSQRT", [(INT8, [5] * 7 + [-1])], "negative"),
    ("SQRT", [(INT16, [5] * 7 + [-1])], "negative"),
    ("DIV", [INT16, (INT16, range(8))], "division by zero"),
    ("POW", [Tensor("int32", (2,)), (Tensor("int32", (2,)), [2, -1])], "negative power"),
]


@pytest.mark.parametrize(("name", "inputs", "cause"), FAULTS, ids=[row[0] for row in FAULTS])
def test_bad_data_raises(backend, name, inputs, cause):
    with pytest.raises(tflrun.Error, match=f"{name}.*{cause}"):
        run(backend, name, inputs)


def test_values_with_large_scales_compare_as_real_numbers(backend):
    inputs = [(Tensor("int8", (3,), 1.0), [5, 6, 7]), (Tensor("int8", (3,), 2.0), [3, 3, 3])]
    assert run(backend, "LESS", inputs, Tensor("bool")).tolist() == [True, False, False]


def test_a_shift_out_of_range_gives_zero(backend):
    spec = Tensor("int16", (4,))
    shifted = run(backend, "STABLEHLO_SHIFT_LEFT", [(spec, [3] * 4), (spec, [-1, 15, 16, 33])])
    assert shifted.tolist() == [0, -32768, 0, 0]


def test_an_integer_power_wraps_around(backend):
    spec = Tensor("int32", (2,))
    assert run(backend, "POW", [(spec, [3, -1]), (spec, [21, 2**31 - 1])]).tolist() == [3**21 % 2**32, -1]


def test_a_transform_of_one_column(backend):
    inputs = [(Tensor("float32", (4, 1)), [1, 2, 3, 4]), const([4, 1])]
    np.testing.assert_allclose(
        run(backend, "RFFT2D", inputs, Tensor("complex64"))[:, 0], [10, -2 + 2j, -2, -2 - 2j], 1e-6
    )


@pytest.mark.parametrize("name", ["RANDOM_UNIFORM-int32", "RANDOM_STANDARD_NORMAL-int32", "MULTINOMIAL-float32"])
def test_random_numbers_go_on_as_in_litert(backend, name):
    case = CASES[name]
    interpreters = allocated(case.content, backend), litert_interpreter(case.content)
    calls = [caller(x, [detail["index"] for detail in x.get_output_details()[:2]]) for x in interpreters]
    for _ in range(3):
        assert_matches(*(call(case.feed) for call in calls))


def test_operators_without_a_seed_draw_different_numbers(backend):
    r = Recipe(0)
    call = caller(allocated(r.finish([r.op("RANDOM_UNIFORM", [const([8])], Tensor()) for _ in range(2)]), backend))
    assert len({x.tobytes() for x in call([]) + call([])}) == 4


def test_nan_never_wins_an_arg_max_and_check_says_where_litert_differs(backend):
    r = Recipe(0)
    x = r.x("float32", (2, 4), [[np.nan, np.nan, 0, 0], [1, 3, 2, 0]])
    content = r.finish(r.op("ARG_MAX", [x, const(1)], Tensor("int32"), output_type="int32"))
    assert ours(content, r.feed, backend)[0].tolist() == [2, 1]
    report = tflrun.check(content, r.feed, device=backend)
    assert report.passed and "NaN" in str(report.notes)


@pytest.mark.parametrize("name", ["lstm-plain-asymmetric", "svdf-asymmetric", "CONV_2D-int8-weights-stem-float32"])
def test_check_names_activations_that_have_no_range(name):
    feed = [x.copy() for x in CASES[name].feed]
    feed[0].flat[1::7] = np.nan
    report = tflrun.check(CASES[name].content, feed, device="numpy")
    assert report.passed and "a NaN or an infinity" in str(report.notes)


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("lstm-plain-hybrid", 1 / 2),
        ("lstm-everything-asymmetric", 1 / 3),
        ("lstm-both-ways-merged-hybrid", 1 / 2),
        ("rnn-both-ways-apart-hybrid", 1 / 2),
        ("svdf-hybrid", 1 / 3),
    ],
)
def test_a_nan_excuses_only_its_own_sequence(name, share):
    case = CASES[name]
    op, x = graph_of(case.content).operators[0], case.feed[0].copy()
    x.flat[-2] = np.nan
    inputs = [x, *(y and (np.zeros(y.shape, y.dtype) if y.data is None else y.data) for y in op.operands[1:])]
    bug = litert_bugs.find(op, inputs, [np.zeros(y.shape, y.dtype) for y in op.outputs])
    assert {mask.mean() for mask in bug.masks} == {share} and all(mask.flat[-1] for mask in bug.masks)
    assert tflrun.check(case.content, [x], device="numpy")


@pytest.mark.parametrize("flipped", [False, True])
def test_a_nan_excuses_only_its_own_row_of_a_matrix_product(flipped):
    r = Recipe(0)
    x, weights = r.x("float32", (2, 8, 8)), r.constant(Tensor("int8", (8, 5), 0.01))
    content = r.finish(r.op("BATCH_MATMUL", [x, replace(weights, data=weights.data | 1)], adj_x=flipped))
    r.feed[0][1, 2, 7] = np.nan
    (op,) = graph_of(content).operators
    (mask,) = litert_bugs.find(op, [*r.feed, op.inputs[1].data], [np.zeros((2, 8, 5), np.float32)]).masks
    assert mask.sum() == 5 and mask[1, 7 if flipped else 2].all()
    assert tflrun.check(content, r.feed, device="numpy")


@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "CONV_2D"])
def test_an_infinity_excuses_only_its_own_sample(name):
    case = CASES["hybrid-infinity-float32"]
    op = next(op for op in graph_of(case.content).operators if op.name == name)
    bug = litert_bugs.find(op, [case.feed[0], op.inputs[1].data], [np.zeros(op.output.shape, np.float32)])
    assert bug.masks[0].reshape(4, 6).tolist() == [[lost] * 6 for lost in (True, True, True, False)]


def test_a_quantised_product_of_nothing_is_one(backend):
    r = Recipe(0)
    content = r.finish(r.op("REDUCE_PROD", [r.x("int8", (0, 2)), const([0])], Tensor("int8", (), 0.1, -3)))
    assert ours(content, r.feed, backend)[0].tolist() == [7, 7]
    assert tflrun.check(content, r.feed, device=backend).passed
