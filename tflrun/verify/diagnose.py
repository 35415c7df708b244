"""Judging one invocation against LiteRT's tensors, and finding where a difference comes from."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tflrun.core.ir import Graph, Operand, Operator
from tflrun.opencl.tensor import Tensor
from tflrun.ops import REGISTRY, reference
from tflrun.ops.control import CALLING
from tflrun.ops.linear.float16 import in_float16
from tflrun.ops.linear.operands import is_hybrid
from tflrun.runtime.backend import Backend
from tflrun.runtime.stages import Stage, StagedGraph
from tflrun.verify import litert_bugs
from tflrun.verify.compare import (
    DRIFT_TOLERANCE,
    FAST_TOLERANCE,
    FLOAT16_TOLERANCE,
    FUSED_TOLERANCE,
    MODEL_TOLERANCE,
    OPERATOR_TOLERANCE,
    Comparison,
    compare,
    relative_error,
)
from tflrun.verify.spill import Spill

Tensors = Mapping[int, np.ndarray]
Spread = Mapping[int, float]  # for each output, the `relative_error` between LiteRT's own kernel sets
SPREADS = 2  # two results that are each within the spread of the true one can be twice as far apart
_OVERFLOWING = 1e17  # a sum of products of such floats may pass the range of float32
_ROWS_FOR_A_TIE = 32  # a dynamic-range layer's input has one in some hundreds of rows
_SEGMENT_BYTES = 128 << 20  # of the tensors that the operators of one plan read and write


@dataclass(frozen=True)
class Invocation:
    """What tflrun did: the operators that ran, their inputs and states, and the outputs."""

    graph: Graph
    given: Tensors
    outputs: Tensors
    fused: Collection[int]  # the tensors that passed from one operator to the next inside a kernel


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
    amplified: bool = False  # it failed only because one operator amplifies the rounding of its float inputs
    comparisons: list[Comparison] = field(default_factory=list)
    first_difference: Difference | None = None
    notes: list[str] = field(default_factory=list)


def traced(stages: Sequence[Stage]) -> Graph:
    """The operators that these stages ran, as one graph."""
    ran = {op.output.index: op for stage in stages for op in (*stage.runnable.operators, *stage.blocking)}
    table = {x.index: x for op in ran.values() for x in op.outputs}
    table = {index: x for stage in reversed(stages) for index, x in stage.graph.operands.items()} | table
    return replace(stages[0].graph, operands=table, operators=tuple(ran.values()))


def fused_tensors(graph: Graph, stages: Sequence[Stage]) -> set[int]:
    """The tensors of the `traced` graph whose producer shares a kernel with a consumer, or has none, as a view."""
    steps = [step for stage in stages if stage.executor.plan for step in stage.executor.plan.with_steps().steps]
    kernels: dict[int, set[int]] = {}  # by an operator's first output
    for number, step in enumerate(steps):
        for op in step.operators:
            kernels.setdefault(op.output.index, set()).add(number)
    readers: dict[int, set[int]] = {}  # the kernels that read a tensor, also through views
    fused = set()
    for op in reversed(graph.operators):
        own = kernels.get(op.output.index, set())
        after = set[int]().union(*(readers.get(y.index, ()) for y in op.outputs))
        if own & after or (after and not own):
            fused |= {y.index for y in op.outputs}
        for x in op.inputs:
            readers.setdefault(x.index, set()).update(own or after)
    return fused


def judge(run: Invocation, backend: Backend, theirs: Tensors, spread: Callable[[], Spread] = dict) -> Verdict:
    """`theirs` has all of LiteRT's tensors. `spread` is called only if the verdict depends on it."""
    verdict, graph, theirs = Verdict(), run.graph, _merged(run.given, theirs)
    corrected, tainted = _corrected(graph, theirs, verdict.notes)
    expected = corrected

    def outputs_hold(tolerance: float, integers_too: bool = False, spread: Mapping[int, float] = {}) -> bool:
        verdict.comparisons = [
            replace(
                compare(x, expected[i], max(tolerance, SPREADS * spread.get(i, 0)), integers_too),
                against_formula=expected[i] is not theirs[i] and relative_error(expected[i], theirs[i]) > 0,
                litert_difference=relative_error(x, theirs[i]),
            )
            for i, x in run.outputs.items()
        ]
        verdict.passed = all(comparison.passed for comparison in verdict.comparisons)
        return verdict.passed

    single = len(graph.operators) <= 1 and not any(op.graphs for op in graph.operators)
    tolerance = OPERATOR_TOLERANCE if single else MODEL_TOLERANCE
    if outputs_hold(tolerance):
        return verdict
    judged = _without_overflows(graph, corrected, theirs, tainted, verdict.notes)
    verdict.first_difference = _wrong_operator(graph, backend, theirs, judged)
    if verdict.first_difference:
        return verdict
    if tainted:
        verdict.notes.append("no operator differs, and the outputs are compared with tflrun's own formulas in NumPy")
        expected = _merged(_results(replace(backend, device=None), graph, run.given), corrected)
        if outputs_hold(tolerance):
            return verdict
    unfused = _results(backend, graph, run.given)
    verdict.first_difference = _wrong_fusion(run, backend, theirs, unfused)
    if verdict.first_difference:
        verdict.notes.append("each operator holds alone, but the fused kernels differ from the unfused ones")
        return verdict
    origin = next((x for i, x in unfused.items() if i in expected and relative_error(x, expected[i])), None)
    from_floats = origin is not None and origin.dtype.kind in "fc"
    if outputs_hold(DRIFT_TOLERANCE, from_floats):
        allowed = f"{DRIFT_TOLERANCE:.0%}"
    elif from_floats and outputs_hold(DRIFT_TOLERANCE, from_floats, spread()):
        allowed = f"{SPREADS} times as much as LiteRT's own kernel sets do"
    else:
        verdict.first_difference = _first_difference(graph, unfused, expected, MODEL_TOLERANCE)
        verdict.amplified = from_floats and _sets_in_at_once(graph, unfused, expected)
        verdict.notes.append("each operator holds on LiteRT's inputs for it, so the model amplifies rounding")
        return verdict
    verdict.drift = True
    verdict.notes.append(f"drift: each operator holds, so what follows from floats may differ by {allowed}")
    return verdict


def _wrong_operator(graph: Graph, backend: Backend, theirs: Tensors, corrected: Tensors) -> Difference | None:
    """Each operator on LiteRT's inputs for it. Fast precision gets its own tolerance, and does not excuse the rest."""
    apart, given = _isolated(graph, theirs)
    exact = (
        replace(backend, options=replace(backend.options, fast=False, half=False)) if backend.options.fast else backend
    )
    difference = _first_difference(graph, _results(exact, apart, given), corrected, OPERATOR_TOLERANCE)
    if backend.options.fast and not difference:
        return _first_difference(graph, _results(backend, apart, given), corrected, FAST_TOLERANCE)
    return difference


def _wrong_fusion(run: Invocation, backend: Backend, theirs: Tensors, unfused: Tensors) -> Difference | None:
    """Where the fused kernels differ from the `unfused` ones by more than amplified rounding.

    Even those share views and buffers, so each operator must give the same alone, on the inputs that it had there.
    A fused kernel may sum in another order. So each runs on LiteRT's inputs for it, where nothing is amplified, beside
    its operators one by one. If all give the same bits both ways, the whole model has no reason to differ.
    """
    tolerance = FAST_TOLERANCE if backend.options.fast else FUSED_TOLERANCE
    alone = _results(backend, *_isolated(run.graph, _merged(unfused, run.given)))
    if difference := _first_difference(run.graph, unfused, alone, tolerance):
        return difference
    whole = _first_difference(run.graph, run.outputs, unfused, MODEL_TOLERANCE)
    if whole is None:
        return None
    fused, singly = _both_ways(run, backend, theirs, run.fused)
    if not any(relative_error(fused[index], singly[index]) for index in fused):
        return whole
    difference = _unsteady(run.graph, fused, singly, tolerance)
    layers = [op for op in run.graph.operators if op.name == "FULLY_CONNECTED" and is_hybrid(op)]
    if difference and any(_flips_rows(op, difference, run.fused) for op in layers):
        # Later layers amplify such a step, so now the kernels end where a layer quantises its input.
        cut = {*run.fused} - {op.inputs[0].index for op in layers}
        return _unsteady(run.graph, *_both_ways(run, backend, theirs, cut), tolerance)
    return difference


def _both_ways(run: Invocation, backend: Backend, theirs: Tensors, inner: Collection[int]) -> tuple[Tensors, Tensors]:
    """The tensors that are not `inner`, each from LiteRT's others: with fusion, and with the operators one by one."""
    apart, given = _isolated(run.graph, _Renamed(theirs, {index: index for index in theirs if index not in inner}))
    ends = [index for index in run.graph.producers() if index not in inner or index in run.outputs]
    return _results(backend, apart, given, ends), _results(backend, apart, given)


def _unsteady(graph: Graph, fused: Tensors, singly: Tensors, tolerance: float) -> Difference | None:
    producers = graph.producers()
    steady = {index: index for index, x in fused.items() if not _flips(producers[index], x, singly[index])}
    return _first_difference(graph, _Renamed(fused, steady), singly, tolerance)


def _flips_rows(layer: Operator, difference: Difference, fused: Collection[int]) -> bool:
    """Whether ties in the input of a dynamic-range layer before it explain a difference: it is small, in a few rows."""
    rows, found = layer.inputs[0].size // layer.inputs[1].shape[-1], difference.comparison
    few = found.count * rows <= found.size * (1 + rows // _ROWS_FOR_A_TIE)
    small = found.worst <= found.limit * DRIFT_TOLERANCE / FUSED_TOLERANCE
    return layer.index <= difference.index and layer.inputs[0].index in fused and few and small


def _flips(op: Operator, one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two results of a QUANTIZE of floats differ only in that a few ties went the other way."""
    if op.name != "QUANTIZE" or op.inputs[0].dtype.kind != "f":
        return False
    comparison = compare(one, other, 0)
    return comparison.worst <= 1 and comparison.count <= 1 + comparison.size // 1000


def _sets_in_at_once(graph: Graph, ours: Tensors, expected: Tensors) -> bool:
    """Whether the first operator that is beyond a model's tolerance has inputs that differ by mere rounding."""

    def hold(operands: Sequence[Operand], tolerance: float) -> bool:
        known = (x.index for x in operands if x.index in ours and x.index in expected)
        return all(compare(ours[index], expected[index], tolerance).passed for index in known)

    return next(
        (hold(op.inputs, FUSED_TOLERANCE) for op in graph.operators if not hold(op.outputs, MODEL_TOLERANCE)), False
    )


def _corrected(graph: Graph, theirs: Tensors, notes: list[str]) -> tuple[Tensors, set[int]]:
    """LiteRT's tensors, with our formula's values where a known bug affects them, and which of those flow further."""
    corrected, tainted, consumers = Spill(), set[int](), graph.consumers()
    for op in graph.operators:
        if op.name not in REGISTRY or any(not x.is_constant and x.index not in theirs for x in op.inputs):
            continue
        states = sum(op.optional(i) is not None for i in REGISTRY[op.name].updating(op))
        states += REGISTRY[op.name].own_state is not None
        if any(x.index not in theirs for x in op.outputs[: len(op.outputs) - states]):
            continue
        results = [theirs[x.index] if x.index in theirs else np.zeros(x.shape, x.dtype) for x in op.outputs]
        if any(result.shape != x.shape for result, x in zip(results, op.outputs)):
            continue
        given: list[Any] = [None if x is None else x.data if x.is_constant else theirs[x.index] for x in op.operands]
        if bug := litert_bugs.find(op, given, results):
            formula = reference.evaluate(op, given)
            corrected.update(
                {x.index: np.where(*choice) for x, *choice in zip(op.outputs, bug.masks, formula, results)}
            )
            tainted |= {x.index for x in op.outputs if consumers[x.index]}
            notes.append(f"{op}: {bug.reason}; there tflrun is compared with its own formula")
    return _merged(corrected, theirs), tainted


def _without_overflows(
    graph: Graph, corrected: Tensors, theirs: Tensors, tainted: Collection[int], notes: list[str]
) -> Tensors:
    """`corrected`, less the results of operators to which a known bug gives floats whose products can overflow.

    LiteRT may have read those from beyond a tensor, and such a result depends on the order of a sum.
    """
    following, left_out = set(tainted), []
    for op in graph.operators:
        if inputs := [x for x in op.inputs if x.index in following]:
            following.update(x.index for x in op.outputs)
            floats = (theirs[x.index] for x in inputs if x.dtype == np.float32 and x.index in theirs)
            left_out += [op] * any(not (np.abs(x) < _OVERFLOWING).all() for x in floats)
    if not left_out:
        return corrected
    notes.append(
        f"what follows may overflow in LiteRT, so {len(left_out)} of the operators count only within the whole"
    )
    results = {x.index for op in left_out for x in op.outputs}
    return _Renamed(corrected, {index: index for index in corrected if index not in results})


def _results(backend: Backend, graph: Graph, given: Tensors, wanted: Sequence[int] = ()) -> Tensors:
    """The results of a graph: by default of all its operators, so that none is fused with the next."""
    outputs, found = tuple(wanted or graph.producers()), Spill()
    known = _merged(found, given)
    for segment in _segments(replace(graph, outputs=outputs)):
        results = StagedGraph(segment, backend).run({index: Tensor.of(known[index][None]) for index in segment.inputs})
        found.update((index, result.read()[0, ...]) for index, result in zip(segment.outputs, results))
        del results
    return _Renamed(found, {index: index for index in outputs})


def _segments(graph: Graph) -> Iterator[Graph]:
    """Consecutive parts of a graph, so that the memory for all of its tensors is never needed at once."""
    parts, size = [list[Operator]()], 0
    for op in graph.operators:
        if size > _SEGMENT_BYTES:
            parts, size = [*parts, []], 0
        parts[-1].append(op)
        size += sum(x.size * x.dtype.itemsize for x in op.inputs + op.outputs if not x.is_constant)
    if len(parts) == 1:
        yield graph
        return
    last_read = {x.index: number for number, part in enumerate(parts) for op in part for x in op.inputs}
    last_read |= dict.fromkeys(graph.outputs, len(parts))
    available = set(graph.inputs)
    for number, part in enumerate(parts):
        inputs = dict.fromkeys(x.index for op in part for x in op.inputs if x.index in available)
        outputs = [x.index for op in part for x in op.outputs if last_read.get(x.index, 0) > number]
        available.update(outputs)
        yield replace(graph, operators=tuple(part), inputs=tuple(inputs), outputs=tuple(outputs))


def _merged(*tables: Any) -> Tensors:
    """The first table that has a tensor gives it, and none is read before it is asked for."""
    return ChainMap(*tables)


@dataclass
class _Renamed(Tensors):
    """Some of the tensors of a table, which are not read before they are asked for."""

    table: Tensors
    indices: Mapping[int, int]  # for each of its own, the table's

    def __getitem__(self, index: int) -> np.ndarray:
        return self.table[self.indices[index]]

    def __contains__(self, index: object) -> bool:
        return index in self.indices

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


def _isolated(graph: Graph, theirs: Tensors) -> tuple[Graph, Tensors]:
    """A graph and its inputs, in which the operators read these tensors instead of each other's results."""
    first = max(graph.operands) + 1

    def detached(x: Operand) -> Operand:
        return replace(x, index=first + x.index) if x.index in theirs or x.is_constant else x

    operators: list[Operator] = [
        replace(op, operands=tuple(x and detached(x) for x in op.operands)) for op in graph.operators
    ]
    table = {x.index: x for op in operators for x in op.inputs + op.outputs}
    given = _Renamed(
        theirs, {index: index - first for index, x in table.items() if index >= first and not x.is_constant}
    )
    return Graph(graph.name, table, tuple(operators), tuple(given), ()), given


def _first_difference(graph: Graph, ours: Tensors, expected: Tensors, tolerance: float) -> Difference | None:
    delegated = any(map(in_float16, graph.operators))  # then XNNPACK gives all float16 results
    for op in graph.operators:
        for x in op.outputs:
            limit = max(tolerance, MODEL_TOLERANCE) if op.name in CALLING else tolerance  # a whole graph's result
            limit = max(limit, FLOAT16_TOLERANCE) if delegated and x.dtype == np.float16 else limit
            known = x.index in ours and x.index in expected
            if known and not (comparison := compare(ours[x.index], expected[x.index], limit)).passed:
                return Difference(op.name, op.index, x.name, comparison)
    return None
