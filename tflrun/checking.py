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
    expected = reference.run(fixed, feed) if tainted else [standard[index] for index in graph.outputs]

    def outputs_hold(tolerance: float) -> bool:
        pairs = zip(graph.outputs, ours, expected)
        report.outputs = [(graph.operands[index].name, compare(a, b, tolerance)) for index, a, b in pairs]
        return all(comparison.passed for _, comparison in report.outputs)

    report.passed = outputs_hold(MODEL_TOLERANCE if len(fixed.operators) > 1 else OPERATOR_TOLERANCE)
    if report.passed and not tainted:
        return report
    report.first_difference = _first_difference(fixed, _replayed(session, fixed, theirs), standard, OPERATOR_TOLERANCE)
    if report.first_difference:
        report.passed = False
    elif not report.passed and outputs_hold(DRIFT_TOLERANCE):
        report.passed = report.drift = True
        report.notes.append(
            f"drift: each operator holds on LiteRT's inputs for it, so the outputs may differ by {DRIFT_TOLERANCE:g}"
        )
    elif not report.passed:
        report.first_difference = _first_difference(
            fixed, _all_results(session, fixed, feed), standard, MODEL_TOLERANCE
        )
        cause = "the model amplifies rounding" if report.first_difference else "the fault is in a fused kernel"
        report.notes.append(f"each operator holds on LiteRT's inputs for it, so {cause}")
    return report


def _standard(graph: Graph, theirs: Tensors, notes: list[str]) -> tuple[Tensors, bool]:
    """LiteRT's tensors, with our formula's values where its own are undefined, and whether those flow further."""
    standard, tainted, consumers = dict(theirs), False, graph.consumers()
    for op in graph.operators:
        results = [theirs[x.index] for x in op.outputs]
        if any(result.shape != x.shape for result, x in zip(results, op.outputs)):
            break
        if gap := REGISTRY[op.name].gap(op, *results):
            given = [None if x is None else theirs[x.index] if x.data is None else x.data for x in op.operands]
            formula = reference.evaluate(op, given)
            standard |= {x.index: np.where(*choice) for x, *choice in zip(op.outputs, gap.masks, formula, results)}
            flows = any(consumers[x.index] for x in op.outputs)
            tainted |= flows
            rest = "the outputs are compared with the NumPy formulas, and each operator with LiteRT"
            notes.append(f"{op}: {gap.reason}; {rest if flows else 'those elements are compared with that rule'}")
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
