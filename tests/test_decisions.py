"""Long chains of decisions, which run in parts."""

import numpy as np
import pytest

from cases import CASES
from cases.base import Recipe
from cases.control import BOOL, assign, counting, following, handle, loop, start_with
from support import allocated, assert_matches, litert_interpreter, oracle, ours
from tflrun.core.samples import caller
from tflrun.runtime import stages
from tflrun.verify.diagnose import traced
from tools.builder import Tensor, const

NUMBERS = Tensor("int32", (5,))


def choose(r, x, then, otherwise, results=NUMBERS):
    """By whether the sum is odd."""
    odd = r.op("EQUAL", [r.op("FLOOR_MOD", [r.op("SUM", [x, const([0])]), const(2)]), const(1)], BOOL)
    graphs = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
    return r.op("IF", [odd, x], results, **graphs)


def chain(r, x, count):
    grow = r.subgraph([NUMBERS], lambda x: r.op("ADD", [r.op("MUL", [x, const(3)]), const([1, 2, 3, 4, 5])]))
    halve = r.subgraph([NUMBERS], lambda x: r.op("FLOOR_DIV", [x, const(2)]))
    for _ in range(count):
        x = r.op("FLOOR_MOD", [choose(r, x, grow, halve), const(1001)])
    return x


def long_lived(r, x):
    early = chain(r, x, 20)
    middle = chain(r, early, 20)
    return [
        r.op("ADD", [r.op("SUB", [chain(r, middle, 20), early]), x]),
        middle,
        x,
        r.op("SHAPE", [x], Tensor("int32"), out_type="int32"),
    ]


def nested(r, x):
    inner = [r.subgraph([NUMBERS], lambda x, count=count: chain(r, x, count)) for count in (40, 3)]
    return chain(r, choose(r, chain(r, x, 20), *inner), 20)


def late_constant(r, x):
    """A branch gives a constant, which is a shape and an output some parts later."""
    shapes = [r.subgraph([NUMBERS], lambda x, s=s: r.op("ADD", [const(s), const(0)])) for s in ([1, 5], [5, 1])]
    x = chain(r, x, 20)
    shape = choose(r, x, *shapes, Tensor("int32", (2,)))
    return [r.op("RESHAPE", [chain(r, x, 40), shape]), shape]


def in_a_loop(r, x):
    return loop(r, [r.parameter(0), x], counting(r, 2), lambda i, x: [following(r, i), chain(r, x, 36)])


def with_state(r, x):
    start_with(r, total=const([0] * 5))
    total = chain(r, r.op("ADD", [x, r.op("READ_VARIABLE", [handle(r, "total")], NUMBERS)]), 20)
    assign(r, handle(r, "total"), total)
    return chain(r, total, 20)


def built(recipe):
    r = Recipe(0)
    return r.finish(recipe(r, r.given(NUMBERS, np.int32([7, 100, 33, 512, 9])))), r.feed


@pytest.mark.parametrize("recipe", [long_lived, nested, late_constant, in_a_loop, with_state])
def test_parts_give_litert_s_results(recipe, backend):
    content, (x, *others) = built(recipe)
    interpreter, theirs = allocated(content, backend), caller(litert_interpreter(content))
    for step in (0, 1, 2, 0):
        assert_matches(caller(interpreter)([x + step, *others]), theirs([x + step, *others]))
        assert any(stage.parts for stage in interpreter._session.stages)


def test_parts_keep_their_inlined_tensors_apart():
    content, feed = built(lambda r, x: chain(r, x, 70))
    caller(interpreter := allocated(content, "numpy"))(feed)
    branches = [op for op in traced(interpreter._session.ran).operators if op.name in ("MUL", "FLOOR_DIV")]
    assert len(branches) == 70


def test_planning_visits_each_operator_a_bounded_number_of_times(monkeypatch):
    visits, specialize = [], stages.specialize
    monkeypatch.setattr(stages, "specialize", lambda g, *rest: visits.append(len(g.operators)) or specialize(g, *rest))
    content, feed = built(lambda r, x: chain(r, x, 300))
    call = caller(interpreter := allocated(content, "numpy"))
    assert_matches(call(feed), oracle(content, feed))
    assert 0 < sum(visits) < 2 * stages.DECISIONS * len(interpreter._session.graph.operators)
    visits.clear()
    assert_matches(call(feed), oracle(content, feed))
    assert not visits


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("IF", "WHILE", "STABLEHLO_CASE"))])
def test_a_cut_at_every_operator_changes_no_result(name, monkeypatch):
    monkeypatch.setattr(stages, "DECISIONS", 1)
    monkeypatch.setattr("tflrun.compiler.passes.cut._may_decide", lambda op, graph: True)
    case = CASES[name]
    assert_matches(ours(case.content, case.feed, "numpy"), case.expected)
