"""What rewrites and fusion do to a plan. That the results stay the same is in test_conformance.py."""

import numpy as np
import pytest

from cases import CASES
from cases.graphs import MERGED, NEAR_MISSES
from support import CPU, HOPPER, assert_matches, graph_of, operators_by_step, oracle, plan_of
from tflrun import InputError
from tflrun.compiler import arena
from tflrun.compiler.passes.optimize import optimize
from tflrun.kernels import strides
from tflrun.ops import reference

both = pytest.mark.parametrize("caps", [HOPPER, CPU], ids=["hopper", "cpu"])


def names(graph):
    return [op.name for op in graph.operators]


@pytest.mark.parametrize(
    "name",
    [
        *(f"atrous-{label}-int8" for label in MERGED),
        "atrous-1d-width-uint8",
        "atrous-1d-height-float32",
        "atrous-computed-paddings-float32",
    ],
)
def test_space_to_batch_around_a_convolution_becomes_dilation(name):
    case = CASES[name]
    graph = optimize(graph_of(case.content))
    (conv,) = (op for op in graph.operators if op.name != "RESHAPE")
    assert max(conv.options["dilation_h_factor"], conv.options["dilation_w_factor"]) > 1
    assert_matches(reference.run(graph, case.feed), oracle(case.content, case.feed))


@pytest.mark.parametrize("label", NEAR_MISSES)
def test_near_misses_keep_their_operators(label):
    assert names(optimize(graph_of(CASES[f"atrous-{label}-int8"].content))) == [
        "SPACE_TO_BATCH_ND",
        "DEPTHWISE_CONV_2D",
        "BATCH_TO_SPACE_ND",
    ]


def test_spatial_padding_joins_the_convolution_and_channel_padding_does_not():
    graph = graph_of(CASES["pooled-shortcut-uint8"].content)
    assert (names(graph).count("PAD"), names(optimize(graph)).count("PAD")) == (2, 1)


def test_constants_fold():
    assert names(graph_of(CASES["DEQUANTIZE-float16"].content)) == ["DEQUANTIZE", "MUL"]


def working_steps(plan):
    """Without the copies between host and device memory."""
    return [operators for operators in operators_by_step(plan) if operators]


@both
def test_a_split_between_convolutions_costs_nothing(caps):
    plan = plan_of(CASES["conv-split-conv-uint8"].content, caps)
    assert working_steps(plan) == [["CONV_2D"]] * 3
    assert len(plan.specs) == 3 + (plan.zero_copy and not caps.cpu)


@both
def test_producers_write_into_a_concatenation_even_with_other_readers(caps):
    steps = working_steps(plan_of(CASES["dense-block-float32"].content, caps))
    assert len(steps) == 4 and all("CONV_2D" in operators for operators in steps)


@both
def test_residual_adds_join_their_convolutions(caps):
    steps = working_steps(plan_of(CASES["inverted-residuals-int8"].content, caps))
    assert [operators[-2:] for operators in steps if "ADD" in operators] == [["CONV_2D", "ADD"]] * 2


def test_depthwise_joins_pointwise_and_resize_joins_arg_max():
    assert ["DEPTHWISE_CONV_2D", "CONV_2D", "ADD"] in working_steps(plan_of(CASES["inverted-residuals-int8"].content))
    assert working_steps(plan_of(CASES["segmentation-head-uint8"].content)) == [["RESIZE_BILINEAR", "ARG_MAX"]]


def test_simple_kernels_are_plain_and_unfused():
    content = CASES["conv-split-conv-uint8"].content
    plan = plan_of(content, kernels="simple")
    assert operators_by_step(plan) == [["CONV_2D"], ["SPLIT"], ["SPLIT"], ["CONV_2D"], ["CONV_2D"]]
    assert all(kernel.name.endswith("width=1, depth=1)") for kernel in plan.kernels) and plan.launch_count == 5
    partly = plan_of(content, kernels="simple:split, RESIZE_BILINEAR")
    kinds = {
        (operators[0], type(kernel).__name__)
        for operators, kernel in zip(operators_by_step(partly), partly.kernels)
        if operators
    }
    assert kinds == {("CONV_2D", "TiledConv"), ("SPLIT", "Evaluate")}


def test_simple_kernels_come_from_the_environment_and_switch_passes_off(monkeypatch):
    monkeypatch.setenv("TFLRUN_KERNELS", "simple:BATCH_TO_SPACE_ND")
    assert ["BATCH_TO_SPACE_ND"] in operators_by_step(plan_of(CASES["atrous-plain-int8"].content))


@pytest.mark.parametrize("kernels", ["plain", "simple:", "simple:SPLITT", "tuned:SPLIT"])
def test_unknown_kernel_choices_are_refused(kernels):
    with pytest.raises(InputError, match="kernels"):
        plan_of(CASES["SPLIT-int8"].content, kernels=kernels)


def test_blocks_that_live_together_do_not_overlap():
    random = np.random.default_rng(0)
    blocks = [
        arena.Block(int(random.integers(1, 999)), first, first + int(random.integers(0, 6))) for first in range(200)
    ]
    placed = list(zip(blocks, arena.plan(blocks)))
    for i, (a, start_a) in enumerate(placed):
        assert all(
            b.last < a.first or start_a + a.size <= start or start + b.size <= start_a for b, start in placed[:i]
        )


def test_composed_strides_visit_the_same_elements():
    random, composed = np.random.default_rng(0), 0

    def pick(array):
        sliced = array[tuple(slice(random.integers(0, 2), None, random.choice([1, 1, 2, -1])) for _ in array.shape)]
        return sliced.transpose(random.permutation(array.ndim))

    for _ in range(2000):
        inner = pick(np.arange(6 * 4 * 6).reshape(6, 4, 6))
        split = next(n for n in random.permutation(7) + 1 if inner.size % n == 0)
        outer = pick(np.arange(inner.size).reshape((random.choice([0, 1]) and inner.shape) or (split, -1)))
        axes = strides.collapse(inner.shape, [stride // 8 for stride in inner.strides])
        if outer.size and (
            found := strides.compose(axes, outer.shape, [stride // 8 for stride in outer.strides], outer.flat[0])
        ):
            composed += 1
            addresses = inner.flat[0] + found[1] + np.tensordot(found[0], np.indices(outer.shape), 1)
            assert np.array_equal(addresses, inner.ravel()[outer])
    assert composed > 500
