"""Comparing a model's results with those of LiteRT's reference kernels."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tflrun import child, reference
from tflrun.compare import DRIFT_TOLERANCE, MODEL_TOLERANCE, OPERATOR_TOLERANCE, Comparison, compare
from tflrun.device import Device
from tflrun.errors import InputError
from tflrun.interpreter import Interpreter
from tflrun.ir import Graph, Operand, Operator
from tflrun.ops import REGISTRY
from tflrun.samples import caller, random_inputs
from tflrun.session import Session

_ONLY_IN_XNNPACK = "Convolution2DTransposeBias"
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
class Report:
    """True if the check passed. `outputs` has a name and a comparison for each output of the model."""

    device: str
    resolver: str
    passed: bool = False
    drift: bool = False
    outputs: list[tuple[str, Comparison]] = field(default_factory=list)
    first_difference: Difference | None = None
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.passed


def check(
    model: str | os.PathLike[str] | bytes,
    inputs: Sequence[np.ndarray] | None = None,
    *,
    device: str | Device | None = None,
    kernels: str | None = None,
    precision: str = "exact",
    seed: int = 0,
) -> Report:
    """Run a model, given as a path or as bytes, here and in LiteRT. Without `inputs` it uses seeded random ones."""
    path, content = (None, model) if isinstance(model, bytes) else (model, None)
    interpreter = Interpreter(path, content, device=device, kernels=kernels, precision=precision)
    session = interpreter._session
    graph, feed = session.graph, random_inputs(interpreter, seed) if inputs is None else [np.asarray(x) for x in inputs]
    if len(feed) != len(graph.inputs):
        raise InputError(f"the model takes {len(graph.inputs)} inputs, not {len(feed)}")
    for index, x in zip(graph.inputs, feed):
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    ours = caller(interpreter)(feed)

    report = Report(interpreter.device_name, "BUILTIN_REF")
    if any(op.name == _ONLY_IN_XNNPACK for op in graph.operators):
        report.resolver = "AUTO"
        report.notes.append(f"compared with LiteRT's default resolver, the only one that has {_ONLY_IN_XNNPACK}")
    assert session.last is not None
    fixed = session.last.graph
    wanted = [*graph.outputs, *(x.index for op in fixed.operators for x in op.outputs)]
    theirs = child.tensors(interpreter._model.content, feed, list(dict.fromkeys(wanted)), report.resolver)
    theirs |= dict(zip(graph.inputs, feed))
    standard, tainted = _standard(fixed, theirs, report.notes)
    expected = [standard[index] for index in graph.outputs]

    def outputs_hold(tolerance: float, integers_too: bool = False) -> bool:
        pairs = zip(graph.outputs, ours, expected)
        report.outputs = [(graph.operands[i].name, compare(a, b, tolerance, integers_too)) for i, a, b in pairs]
        return all(comparison.passed for _, comparison in report.outputs)

    tolerance = MODEL_TOLERANCE if len(fixed.operators) > 1 else OPERATOR_TOLERANCE
    report.passed = outputs_hold(tolerance)
    if report.passed:
        return report
    report.first_difference = _first_difference(fixed, _replayed(session, fixed, theirs), standard, OPERATOR_TOLERANCE)
    if report.first_difference:
        return report
    if tainted:
        report.notes.append("each operator holds, and the outputs are compared with the NumPy formulas")
        expected = reference.run(fixed, feed)
        if outputs_hold(tolerance):
            report.passed = True
            return report
    unfused = _all_results(session, fixed, feed)
    origin = next((x for index, x in unfused.items() if compare(x, standard[index], 0).worst), None)
    if outputs_hold(DRIFT_TOLERANCE, integers_too=origin is not None and origin.dtype.kind == "f"):
        report.passed = report.drift = True
        report.notes.append(
            f"drift: each operator holds, so what follows from floats may differ by {DRIFT_TOLERANCE:g}"
        )
    else:
        report.first_difference = _first_difference(fixed, unfused, standard, MODEL_TOLERANCE)
        cause = "the model amplifies rounding" if report.first_difference else "the fault is in a fused kernel"
        report.notes.append(f"each operator holds on LiteRT's inputs for it, so {cause}")
    return report


def _standard(graph: Graph, theirs: Tensors, notes: list[str]) -> tuple[Tensors, bool]:
    """LiteRT's tensors, with our formula's values where its own are no standard, and whether those flow further."""
    standard, tainted, consumers = dict(theirs), False, graph.consumers()
    for op in graph.operators:
        results = [theirs[x.index] for x in op.outputs]
        if any(result.shape != x.shape for result, x in zip(results, op.outputs)):
            break
        given = [None if x is None else theirs[x.index] if x.data is None else x.data for x in op.operands]
        with np.errstate(all="ignore"):
            gap = REGISTRY[op.name].gap(op, given, results) if any(result.size for result in results) else None
        if gap:
            formula = reference.evaluate(op, given)
            standard |= {x.index: np.where(*choice) for x, *choice in zip(op.outputs, gap.masks, formula, results)}
            tainted |= any(consumers[x.index] for x in op.outputs)
            notes.append(f"{op}: {gap.reason}; there the standard is tflrun's formula")
    return standard, tainted


def _all_results(like: Session, graph: Graph, feed: Sequence[np.ndarray]) -> Tensors:
    outputs = tuple(x.index for op in graph.operators for x in op.outputs)
    session = Session(replace(graph, outputs=outputs), like.device, like.settings)
    session.allocate()
    assert session.first is not None
    for position, x in enumerate(feed):
        session.first.runner.put(position, x)
    session.invoke()
    assert session.last is not None
    return {index: session.last.runner.output(position)[0, ...] for position, index in enumerate(outputs)}


def _replayed(like: Session, graph: Graph, theirs: Tensors) -> Tensors:
    """Each operator's results when it is given LiteRT's inputs for it."""
    first = max(graph.operands) + 1

    def detached(x: Operand) -> Operand:
        return replace(x, index=first + x.index)

    operators: list[Operator] = []
    for op in graph.operators:
        operands = tuple(x and detached(x) for x in op.operands)
        operators.append(replace(op, operands=operands, outputs=tuple(replace(x, data=None) for x in op.outputs)))
    table = {x.index: x for op in operators for x in op.inputs + op.outputs}
    inputs = tuple(index for index, x in table.items() if index >= first and x.data is None)
    feed = [theirs[index - first] for index in inputs]
    return _all_results(like, Graph(graph.name, table, tuple(operators), inputs, ()), feed)


def _first_difference(graph: Graph, ours: Tensors, standard: Tensors, tolerance: float) -> Difference | None:
    for op in graph.operators:
        for x in op.outputs:
            if not (comparison := compare(ours[x.index], standard[x.index], tolerance)).passed:
                return Difference(op.name, op.index, x.name, comparison)
    return None
