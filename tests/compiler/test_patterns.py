"""Attention, norms and projections are recognised in each form, and only where that keeps the result."""

import numpy as np
import pytest

from cases import CASES
from cases.attention import (
    LOWEST,
    PROJECTIONS,
    affine,
    attention,
    norm,
    normal,
    number,
    projected,
    reshape,
    transformer_layer,
    transpose,
)
from cases.base import Case, Recipe
from support import CPU, HOPPER, assert_matches, graph_of, operators_by_step, plan_of
from tflrun.compiler.passes.optimize import optimize
from tflrun.kernels.attention.attention import Attention
from tflrun.kernels.attention.decoding import MergedSplits
from tflrun.kernels.expr import View
from tflrun.kernels.gemm.stacked import Stacked
from tflrun.kernels.reduce.fold import Fold
from tflrun.kernels.reduce.norm import Norm
from tflrun.ops import reference
from tools.builder import Tensor, const

FAMILIES = {"attention": "ATTENTION", "norm": "NORM", "projections": "PROJECTIONS"}


def rewritten(case):
    """The names of the operators after the passes, whose references must still give LiteRT's results."""
    graph = optimize(graph_of(case.content), gpu=True)
    assert_matches(reference.run(graph, case.feed), case.expected)
    return [op.name for op in graph.operators]


def values(plan, kind):
    return [node for step in plan.steps for node in dict.fromkeys(step.value.nodes()) if isinstance(node, kind)]


@pytest.mark.parametrize("name", [name for name in CASES if name.split("-")[0] in FAMILIES])
def test_each_form_becomes_one_operator_and_one_step(name):
    family = name.split("-")[0]
    assert rewritten(CASES[name]).count(FAMILIES[family]) == 1
    plan = plan_of(CASES[name].content)
    if family == "projections":
        assert len(values(plan, Stacked)) == 1
    else:
        steps = [step for step in plan.steps if step.operators]
        masks = [step for step in steps if "SOFTMAX" not in (op.name for op in step.operators)]
        around = len(values(plan, Fold | MergedSplits))  # over a cache: the mask's spans, and the merging of splits
        assert len(steps) - len(masks) * (family == "attention") - around == 1 and len(masks) <= 1


@pytest.mark.parametrize(
    ("mask", "causal", "kept"),
    [("zeros", False, False), ("causal", True, False), ("causal_select", True, False), ("band", False, True)],
)
def test_a_constant_mask_is_dropped_where_the_kernel_needs_none(mask, causal, kept):
    case = Case(mask, lambda r: attention(r, "float32", 20, 30, 8, heads=4, kv_heads=2, mask=mask))
    (found,) = values(plan_of(case.content), Attention)
    assert (found.causal, found.mask is not None, found.kv_heads) == (causal, kept, 2)


def test_joined_queries_are_split_into_their_heads():
    (found,) = values(plan_of(CASES["attention-joined_queries-float32"].content), Attention)
    assert (found.heads, found.kv_heads, found.queries) == (6, 2, 37)


def _scores_as_output(r):
    kept = []
    return [attention(r, "float32", 6, 6, 4, between=lambda x: kept.append(x) or x), *kept]


def _between(function):
    return lambda r: attention(r, "float32", 6, 6, 4, between=lambda x: function(r, x))


def _weak_select(r, x):
    return r.op("SELECT_V2", [r.x("bool", (6, 6)), x, number(-3)], Tensor("float32"))


def _left_padded(*masks):
    return lambda r: attention(r, "float32", 6, 6, 4, mask=masks)


def _scaled_between_masks(r, x):
    """Each key is hidden by one of the two masks, and then both stop at the lowest float."""
    first, second = (r.x("bool", (6,), np.arange(6) % 2 == rest) for rest in (0, 1))
    x = r.op("MUL", [r.op("SELECT_V2", [first, x, number(-2.38e38)], Tensor("float32")), number(2)])
    return r.op("SELECT_V2", [second, x, number(LOWEST)], Tensor("float32"))


def _spoiled(place, function, **form):
    def recipe(r):
        return norm(r, "float32", (6, 6), spoil=lambda name, y: function(r, y) if name == place else y, **form)

    return recipe


def _norm_with_output(place):
    def recipe(r):
        kept = []
        return [_spoiled(place, lambda r, y: kept.append(y) or y)(r), *kept]

    return recipe


def _shuffled_after_a_gain(r):
    """No strides lead from the layer's input back to the gain."""
    x = transpose(r, reshape(r, affine(r, normal(r, 18, 8), 8), 16, 9), 1, 0)
    return projected(r, reshape(r, x, 18, 8), 8, 8)


NEAR_MISSES = {
    "shuffled after a gain": _shuffled_after_a_gain,
    "scores are an output": _scores_as_output,
    "capped scores": _between(lambda r, x: r.op("TANH", [x])),
    "fused activation": _between(lambda r, x: r.op("ADD", [x, number(0.5)], fused_activation_function="RELU")),
    "scale for each key": _between(lambda r, x: r.op("MUL", [x, number(np.arange(6))])),
    "scores move between heads": _between(lambda r, x: r.op("REVERSE_V2", [x, const([1])])),
    "select that hides nothing": _between(_weak_select),
    "selects with two fills": _left_padded(("SELECT_V2", -1e4), ("SELECT_V2", -1e9)),
    "mask added to a fill that shows": _left_padded(("SELECT_V2", -1e9), ("ADD", -1e9)),
    "fill above an added mask": _left_padded(("ADD", -1e9), ("SELECT_V2", -1e4)),
    "scaling between masks": lambda r: attention(
        r, "float32", 6, 6, 4, scale="beta", between=lambda x: _scaled_between_masks(r, x)
    ),
    "few queries, many keys and an odd size": lambda r: attention(r, "float32", 1, 300, 5),
    "variance is an output": _norm_with_output("variance"),
    "root is an output": _norm_with_output("root"),
    "mean of the columns": _spoiled("mean", lambda r, y: transpose(r, y, 1, 0)),
    "root of the columns": _spoiled("root", lambda r, y: transpose(r, y, 1, 0)),
    "half of the mean": _spoiled("mean", lambda r, y: r.op("MUL", [y, number(0.5)])),
    "unbiased variance": _spoiled("variance", lambda r, y: r.op("MUL", [y, number(1.2)])),
    "moments of other rows": _spoiled("mean", lambda r, y: transpose(r, y, 1, 0), variance="moments"),
    "different inputs": lambda r: [projected(r, normal(r, 20, 8), 8, 8) for _ in range(2)],
    "different types": lambda r: (lambda x: [projected(r, x, 8, 8, kind) for kind in PROJECTIONS[:4]])(
        normal(r, 20, 8)
    ),
    "activations": lambda r: (lambda x: [r.op("GELU", [projected(r, x, 8, 8)]) for _ in range(2)])(normal(r, 20, 8)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert not set(rewritten(Case(name, NEAR_MISSES[name]))) & set(FAMILIES.values())


def test_a_transformer_layer_is_seven_steps_that_name_its_operators():
    r = Recipe(0)
    content = r.finish(transformer_layer(r, "float32", 128, 384))
    plan = plan_of(content)
    steps = [names for names in operators_by_step(plan) if names]
    anchors = [type(k.main).__name__[:4] for k, step in zip(plan.kernels, plan.steps) if step.operators]
    assert anchors == ["Norm", "Conv", "Atte", "Conv", "Norm", "Conv", "Conv"]
    assert [names.count("FULLY_CONNECTED") for names in steps] == [0, 3, 0, 1, 0, 1, 1]
    named = {op.index for step in plan.steps for op in step.operators}
    assert {op.name for op in graph_of(content).operators if op.index not in named} <= {"RESHAPE", "TRANSPOSE"}
    assert all(isinstance(x, View) for x in values(plan, Attention)[0].inputs)


def test_merged_weights_are_the_files_own():
    content = CASES["projections-float32-float32"].content
    (stacked,) = values(plan_of(content), Stacked)
    assert all(np.shares_memory(part.data, np.frombuffer(content, np.uint8)) for part in stacked.inputs)
    assert not values(plan_of(content, CPU), Stacked)


@pytest.mark.parametrize(("simple", "kind"), [("SOFTMAX", Attention), ("RSQRT", Norm), ("FULLY_CONNECTED", Stacked)])
def test_an_operator_with_its_simple_kernel_is_not_fused(simple, kind):
    content = CASES["transformer_layer-float32"].content
    assert values(plan_of(content, HOPPER), kind) and not values(plan_of(content, HOPPER, f"simple:{simple}"), kind)
