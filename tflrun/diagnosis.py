"""Judging one invocation against LiteRT's tensors, and finding where a difference comes from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tflrun import reference
from tflrun.compare import DRIFT_TOLERANCE, MODEL_TOLERANCE, OPERATOR_TOLERANCE, Comparison, compare
from tflrun.flow import Flow, Stage
from tflrun.ir import Graph, Operand, Operator
from tflrun.ops import REGISTRY
from tflrun.ops.control import CALLING
from tflrun.runners import Backend, on_host

Tensors = Mapping[int, np.ndarray]


@dataclass(frozen=True)
class Difference:
    """The first operator whose result differs."""

    operator: str
    index: int
    tensor: str
    comparison: Comparison

    def __str__(self) -> str:
        return f"{self.operator} (operator {self.index}), tensor '{self.tensor}': {self.comparison}"


@dataclass
class Verdict:
    passed: bool = False
    drift: bool = False
    amplified: bool = False  # it failed only because the model amplifies the rounding of floats
    comparisons: list[Comparison] = field(default_factory=list)
    first_difference: Difference | None = None
    notes: list[str] = field(default_factory=list)


def traced(stages: Sequence[Stage]) -> Graph:
    """The operators that these stages ran, as one graph."""
    ran = {op.output.index: op for stage in stages for op in (*stage.front.operators, *stage.blocking)}
    table = {x.index: x for op in ran.values() for x in op.outputs}
    table = {index: x for stage in reversed(stages) for index, x in stage.graph.operands.items()} | table
    return replace(stages[0].graph, operands=table, operators=tuple(ran.values()))


def judge(graph: Graph, backend: Backend, given: Tensors, ours: Tensors, theirs: Tensors) -> Verdict:
    """`given` has the inputs and states of a `traced` graph, `ours` the outputs, and `theirs` all that LiteRT has."""
    verdict, theirs = Verdict(), {**theirs, **given}
    standard, tainted = _standard(graph, theirs, verdict.notes)
    expected = standard

    def outputs_hold(tolerance: float, integers_too: bool = False) -> bool:
        verdict.comparisons = [compare(x, expected[index], tolerance, integers_too) for index, x in ours.items()]
        verdict.passed = all(comparison.passed for comparison in verdict.comparisons)
        return verdict.passed

    single = len(graph.operators) <= 1 and not any(op.graphs for op in graph.operators)
    tolerance = OPERATOR_TOLERANCE if single else MODEL_TOLERANCE
    if outputs_hold(tolerance):
        return verdict
    verdict.first_difference = _first_difference(graph, _replayed(backend, graph, theirs), standard, OPERATOR_TOLERANCE)
    if verdict.first_difference:
        return verdict
    if tainted:
        verdict.notes.append("each operator holds, and the outputs are compared with the NumPy formulas")
        expected = {**standard, **_all_results(replace(backend, device=None), graph, given)}
        if outputs_hold(tolerance):
            return verdict
    unfused = _all_results(backend, graph, given)
    origin = next((x for i, x in unfused.items() if i in standard and compare(x, standard[i], 0).worst), None)
    from_floats = origin is not None and origin.dtype.kind in "fc"
    if outputs_hold(DRIFT_TOLERANCE, integers_too=from_floats):
        verdict.drift = True
        verdict.notes.append(
            f"drift: each operator holds, so what follows from floats may differ by {DRIFT_TOLERANCE:g}"
        )
    else:
        verdict.first_difference = _first_difference(graph, unfused, standard, MODEL_TOLERANCE)
        verdict.amplified = from_floats and verdict.first_difference is not None
        cause = "the model amplifies rounding" if verdict.first_difference else "the fault is in a fused kernel"
        verdict.notes.append(f"each operator holds on LiteRT's inputs for it, so {cause}")
    return verdict


def _standard(graph: Graph, theirs: Tensors, notes: list[str]) -> tuple[Tensors, bool]:
    """LiteRT's tensors, with our formula's values where its own are no standard, and whether those flow further."""
    standard, tainted, consumers = dict(theirs), False, graph.consumers()
    for op in graph.operators:
        if op.name not in REGISTRY or any(x.data is None and x.index not in theirs for x in op.inputs):
            continue
        states = sum(op.optional(i) is not None for i in REGISTRY[op.name].updating(op))
        if any(x.index not in theirs for x in op.outputs[: len(op.outputs) - states]):
            continue
        results = [theirs[x.index] if x.index in theirs else np.zeros(x.shape, x.dtype) for x in op.outputs]
        if any(result.shape != x.shape for result, x in zip(results, op.outputs)):
            continue
        given = [None if x is None else theirs[x.index] if x.data is None else x.data for x in op.operands]
        with np.errstate(all="ignore"):
            gap = REGISTRY[op.name].gap(op, given, results) if any(result.size for result in results) else None
        if gap:
            formula = reference.evaluate(op, given)
            standard |= {x.index: np.where(*choice) for x, *choice in zip(op.outputs, gap.masks, formula, results)}
            tainted |= any(consumers[x.index] for x in op.outputs)
            notes.append(f"{op}: {gap.reason}; there the standard is tflrun's formula")
    return standard, tainted


def _all_results(backend: Backend, graph: Graph, given: Tensors) -> Tensors:
    flow = Flow(replace(graph, outputs=tuple(graph.producers())), backend)
    results = flow.run({index: given[index][None] for index in graph.inputs})
    return {index: on_host(result)[0, ...] for index, result in zip(flow.graph.outputs, results)}


def _replayed(backend: Backend, graph: Graph, theirs: Tensors) -> Tensors:
    """Each operator's results when it is given LiteRT's inputs for it, as far as LiteRT has them."""
    first = max(graph.operands) + 1

    def detached(x: Operand) -> Operand:
        return replace(x, index=first + x.index) if x.index in theirs or x.data is not None else x

    operators: list[Operator] = [
        replace(op, operands=tuple(x and detached(x) for x in op.operands)) for op in graph.operators
    ]
    table = {x.index: x for op in operators for x in op.inputs + op.outputs}
    given = {index: theirs[index - first] for index, x in table.items() if index >= first and x.data is None}
    return _all_results(backend, Graph(graph.name, table, tuple(operators), tuple(given), ()), given)


def _first_difference(graph: Graph, ours: Tensors, standard: Tensors, tolerance: float) -> Difference | None:
    for op in graph.operators:
        for x in op.outputs:
            limit = max(tolerance, MODEL_TOLERANCE) if op.name in CALLING else tolerance  # a whole graph's result
            if x.index in standard and not (comparison := compare(ours[x.index], standard[x.index], limit)).passed:
                return Difference(op.name, op.index, x.name, comparison)
    return None
