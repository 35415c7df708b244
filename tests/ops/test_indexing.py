"""What operators that index by data refuse, and how their work grows."""

import numpy as np
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from cases.detection import scene, suppress
from cases.ordering import top_k
from cases.scatter import scatter
from cases.slices import body, gather
from cases.unpooling import VALID, options, unpool
from support import allocated, assert_matches, oracle, ours, plan_of
from tflrun import loader
from tflrun.errors import OperatorError, UnsupportedError
from tflrun.kernels.index.sort import RankSort
from tflrun.ops import REGISTRY
from tflrun.perf.timing import caller
from tools.builder import Tensor, const

F = "float32"


def built(recipe):
    r = Recipe(1)
    return r.finish(recipe(r)), r.feed


def lookup(r, ids):
    rest = [const([[0, 0]]), const([1, 1]), r.x(F, (1,)), r.x(F, (3, 2))]
    return r.op("EMBEDDING_LOOKUP_SPARSE", [ids, *rest], Tensor())


# A recipe, good data for the first input, bad data for it, and the error.
FAULTS = {
    "SCATTER_ND": (
        lambda r, i: r.op("SCATTER_ND", [i, r.x(F, (1,)), const([3, 3])], Tensor()),
        [[2, 2]],
        [[[0, 3]], [[-1, 0]], [[2**31 - 1, 2**31 - 1]]],
        "out of range",
    ),
    "SPARSE_TO_DENSE": (
        lambda r, i: r.op("SPARSE_TO_DENSE", [i, const([3]), r.x(F, (2,)), r.x(F, ())], Tensor()),
        [2, 0],
        [[0, 3], [-1, 0]],
        "out of range",
    ),
    "UNSORTED_SEGMENT_MAX": (
        lambda r, i: r.op("UNSORTED_SEGMENT_MAX", [r.x(F, (2,)), i, const(3)]),
        [-(2**31), 2],
        [[0, 3]],
        "out of range",
    ),
    "SEGMENT_SUM": (
        lambda r, i: r.op("SEGMENT_SUM", [r.x(F, (3,)), i]),
        [0, 1, 1],
        [[1, 1, 1], [0, 0, 2], [0, 1, 0], [-1, -1, 0], [0, 1, 2**31 - 1]],
        "start at 0 and rise",
    ),
    "EMBEDDING_LOOKUP_SPARSE": (lookup, [2], [[3], [-1]], "out of range"),
    "SLICE": (
        lambda r, i: r.op("SLICE", [r.x(F, (4, 3)), i, const([2, 3])]),
        [2, 0],
        [[3, 0], [0, 1], [-1, 0]],
        "begin",
    ),
    "STRIDED_SLICE": (
        lambda r, i: r.op("STRIDED_SLICE", [r.x(F, (4, 3)), i, i, const([1])], shrink_axis_mask=1),
        [-1],
        [[4]],
        "outside",
    ),
    "REVERSE_SEQUENCE": (
        lambda r, i: r.op("REVERSE_SEQUENCE", [r.x(F, (2, 3)), i], seq_dim=1),
        [3, 2],
        [[4, 0], [0, 4]],
        "longer than its axis",
    ),
    "BROADCAST_ARGS": (lambda r, i: r.op("BROADCAST_ARGS", [i, const([2, 3])]), [1], [[2]], "do not broadcast"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_index_raises_and_leaves_the_interpreter_usable(name, backend):
    recipe, good, wrong, message = FAULTS[name]
    content, feed = built(lambda r: recipe(r, r.parameter(good)))
    call = caller(allocated(content, backend))
    for bad in wrong:
        with pytest.raises(OperatorError, match=f"{name}.*{message}"):
            call([np.int32(bad), *feed[1:]])
    assert_matches(call(feed), oracle(content, feed))


BAD_DATA = {
    "sigma must not be negative": lambda r: suppress(r, *scene(r, 4), 2, 0.5, 0, -1),
    "outside its window": lambda r: unpool(r, [r.x(F, (1, 1, 1, 1)), r.x(F, (1, 1, 1, 1), 4.1)], (), (2, 2)),
    "out of range": lambda r: r.op("SCATTER_ND", [const([[3]]), r.x(F, (1,)), const([3])], Tensor()),
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_other_bad_data_raises(message, backend):
    with pytest.raises(OperatorError, match=message):
        ours(*built(BAD_DATA[message]), backend)


def window(r, dtype, step, **details):
    inputs = [r.x(dtype, (4,)), r.x(dtype, ())]
    return r.op("STABLEHLO_REDUCE_WINDOW", inputs, body_subgraph_index=body(r, dtype, step), **details)


def padded(r, *numbers):
    keys = "edge_padding_low", "edge_padding_high", "interior_padding"
    return r.op("STABLEHLO_PAD", [r.x(F, (4,)), r.x(F, ())], **dict(zip(keys, numbers)))


MALFORMED = {
    "the update .5.": lambda r: r.op("DYNAMIC_UPDATE_SLICE", [r.x(F, (4,)), r.x(F, (5,)), const([0])]),
    "does not have 5 elements": lambda r: top_k(r, r.x(F, (4,)), const(5)),
    "int16 cannot count": lambda r: top_k(r, r.x(F, (40_000,)), const(1), "int16"),
    "axis 1 is out of range": lambda r: r.op("CUMSUM", [r.x(F, (4,)), const(1)]),
    "depth -1": lambda r: r.op("ONE_HOT", [const([0]), const(-1), r.x(F, ()), r.x(F, ())], Tensor()),
    "do not fit the shape": lambda r: r.op("SCATTER_ND", [const([[0]]), r.x(F, (1, 2)), const([3, 3])], Tensor()),
    "segments with the ids": lambda r: r.op("UNSORTED_SEGMENT_SUM", [r.x(F, (3,)), const([0, 0]), const(1)]),
    "no diagonal": lambda r: r.op("MATRIX_SET_DIAG", [r.x(F, (3, 3)), r.x(F, (2,))]),
    "do not fit the scores": lambda r: suppress(r, np.ones((3, 4)), np.ones(4), 2, 0.5, 0),
    "slice sizes": lambda r: gather(r, r.x(F, (4,)), const([[0]]), 2, [1], [], [0], 1, [5]),
    "dimension numbers": lambda r: gather(r, r.x(F, (4,)), const([[0]]), 2, [1], [], [1], 1, [2]),
    "updates .2. do not fit": lambda r: scatter(r, r.x(F, (4,)), const([[0]]), (2,), None, [], [0], [0], 1),
    "paddings .* out of range": lambda r: padded(r, [-(2**40)], [0], [2**39]),
    "strides and dilations": lambda r: window(r, F, "ADD", window_dimensions=[2], window_strides=[0]),
}
REFUSED = {
    "a body that is not one sum": lambda r: window(r, F, "SUB", window_dimensions=[2]),
    "arithmetic in float16": lambda r: scatter(
        r, r.x("float16", (4,)), const([[0]]), (1,), "STABLEHLO_ADD", [], [0], [0], 1
    ),
    "strides other than": lambda r: r.op(
        "MaxUnpooling2D", [r.x(F, (1, 2, 2, 1))] * 2, custom=options(VALID, (2, 2), (1, 1))
    ),
}


@pytest.mark.parametrize("message", MALFORMED | REFUSED)
def test_a_malformed_or_unsupported_form_is_refused_by_its_cause(message):
    with pytest.raises(UnsupportedError if message in REFUSED else tflrun.Error, match=message):
        ours(*built((MALFORMED | REFUSED)[message]), "numpy")


@pytest.mark.parametrize("name", ["SLICE-begin-from-data-int8", "STRIDED_SLICE-index-from-data-float32"])
def test_a_slice_of_a_fixed_shape_reads_its_start_on_the_device(name):
    for op in loader.load_bytes(CASES[name].content).graphs[0].operators[:2]:
        assert all(op.inputs[position].data is not None for position in REGISTRY[op.name].deciding(op))


def test_the_top_of_a_vocabulary_sorts_a_small_part_of_it():
    kernels = plan_of(CASES["TOPK_V2-vocabulary-float32"].content).kernels
    assert max(kernel.main.size for kernel in kernels if isinstance(kernel, RankSort)) < 4000


def test_equal_scores_go_to_the_earlier_box(backend):
    boxes = [[i // 2, 0, i // 2 + 1, 1] for i in range(6)]
    indices, count = ours(*built(lambda r: suppress(r, boxes, [0.5] * 6, 4, 0.5, 0)), backend)
    assert (indices.tolist(), count) == ([0, 2, 4, 0], 3)


def test_all_nans_are_one_value_to_unique(backend):
    content, feed = built(
        lambda r: r.op("UNIQUE", [r.x(F, (4,), [np.nan, 1, -np.nan, 1])], [Tensor(), Tensor("int32")])
    )
    assert_matches(ours(content, feed, backend), [np.float32([np.nan, 1]), np.int32([0, 1, 0, 1])])
