"""Comparing a model's results with those of LiteRT's reference kernels."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tflrun.core.ir import Graph, ModelFile
from tflrun.errors import InputError, ModelError
from tflrun.interpreter import Interpreter
from tflrun.opencl.device import Device
from tflrun.ops.linear.float16 import in_float16
from tflrun.ops.strings import as_strings
from tflrun.runtime import tensor_access
from tflrun.runtime.backend import choose_device
from tflrun.runtime.session import Session
from tflrun.verify import litert_process
from tflrun.verify.compare import Comparison, relative_error
from tflrun.verify.diagnose import Difference, Invocation, Spread, Tensors, fused_tensors, judge, traced
from tflrun.verify.random_inputs import random_arrays

_ONLY_IN_XNNPACK = "Convolution2DTransposeBias"
_RESOLVERS = _REFERENCE, _OPTIMISED, _DEFAULT = "BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "AUTO"
_INVOCATIONS = 4  # of a graph that has state


@dataclass
class Report:
    """True if the check passed. `outputs` has a name and a comparison for each output of each invocation."""

    device: str
    resolver: str
    passed: bool = False
    drift: bool = False
    outputs: list[tuple[str, Comparison]] = field(default_factory=list)
    first_difference: Difference | None = None
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.passed


class Record(NamedTuple):
    label: str  # what tells it from the others
    call: litert_process.Call
    invocation: Invocation


def check(
    model: str | os.PathLike[str] | bytes,
    inputs: Sequence[np.ndarray] | None = None,
    *,
    device: str | Device | None = None,
    kernels: str | None = None,
    precision: str = "exact",
    seed: int = 0,
) -> Report:
    """Run a model, given as a path or as bytes, here and in LiteRT: every signature, and several times if it has state.

    `inputs` are for the main graph. The others, and the main one without them, get seeded random data.
    """
    path, content = (None, model) if isinstance(model, bytes | bytearray | memoryview) else (model, None)
    device = choose_device(device, strict=True) or "numpy"
    interpreter = Interpreter(path, content, device=device, kernels=kernels, precision=precision)
    stored, runs = interpreter.open_model.model, []
    entries = {s.graph: key for key, s in stored.signatures.items()}
    for index in dict.fromkeys([0, *entries]):
        session = interpreter.open_model.session(index)
        for number in range(invocations := _INVOCATIONS if session.functional.writes else 1):
            label = [entries.get(index, "main")] * (len({0, *entries}) > 1) + [f"invocation {number + 1}"] * (
                invocations > 1
            )
            if inputs is None or index:
                session.allocate()  # refuses a model beyond the limits before its inputs are made
                feed = random_arrays(
                    [tensor_access.details(session, i) for i in session.graph.inputs], seed + number, stored.words
                )
            else:
                feed = [np.asarray(x) for x in inputs]
            runs.append(record(session, entries[index] if index else None, feed, ", ".join(label)))
        session.release()

    report = Report(interpreter.device_name, _REFERENCE, passed=True)
    calls = [run.call for run in runs]
    oracle = _oracle(stored, calls, report)
    spreads = cache(partial(_spreads, stored, runs, oracle, report.resolver))
    if any(_has_dynamic_range(run.invocation.graph) for run in runs):
        spreads()  # LiteRT's processes run while this one is still small
    for number, (run, theirs) in enumerate(zip(runs, oracle)):
        outputs = run.invocation.outputs
        if missing := outputs.keys() - theirs.keys():
            raise ModelError(f"LiteRT gives no value for the output tensor {min(missing)}")
        verdict = judge(run.invocation, interpreter.open_model.backend, theirs, lambda: spreads()[number])  # noqa: B023
        spread = (
            spreads()[number] if verdict.drift or not verdict.passed or _has_dynamic_range(run.invocation.graph) else {}
        )
        table, suffix = stored.graphs[run.call.graph].operands, run.label and f" ({run.label})"
        for index, comparison in zip(outputs, verdict.comparisons):
            report.outputs.append((table[index].name + suffix, replace(comparison, litert_spread=spread.get(index))))
        report.notes += [note for note in verdict.notes if note not in report.notes]
        report.drift |= verdict.drift
        if not verdict.passed:
            report.passed, report.drift, report.first_difference = False, False, verdict.first_difference
            break
    return report


def record(session: Session, signature: str | None, feed: Sequence[np.ndarray], label: str) -> Record:
    """Invoke a session, and keep what it takes to judge that."""
    graph = session.graph
    if len(feed) != len(graph.inputs):
        raise InputError(f"the model takes {len(graph.inputs)} inputs, not {len(feed)}")
    inputs = dict(zip(graph.inputs, feed))
    for index, x in inputs.items():
        tensor_access.resize(session, index, x.shape)
    session.allocate()
    for index, x in inputs.items():
        tensor_access.put(session, index, x)
    inputs = {index: as_strings(x) if x.dtype.kind in "SUO" else x for index, x in inputs.items()}
    states = {index: x.read()[0, ...].copy() for index, x in session.states().items()}
    session.invoke()
    outputs = {index: tensor_access.memory(session, index, "check").copy() for index in graph.outputs}
    ran = traced(session.ran)
    wanted = dict.fromkeys([*graph.outputs, *(index for index in ran.producers() if index in graph.operands)])
    given = {index: x for index, x in inputs.items() if not graph.operands[index].is_variable} | states
    invocation = Invocation(ran, given, outputs, fused_tensors(ran, session.ran))
    return Record(label, litert_process.Call(signature, graph.index, inputs, list(wanted)), invocation)


def _has_dynamic_range(graph: Graph) -> bool:
    """Whether some operator takes float activations and quantised weights."""
    return any(
        any(x.dtype.kind == "f" and not x.is_constant for x in op.inputs)
        and any(x.quantization and x.dtype.kind != "f" and x.is_constant for x in op.inputs)
        for op in graph.operators
    )


def _spreads(model: ModelFile, runs: Sequence[Record], oracle: Sequence[Tensors], resolver: str) -> list[Spread]:
    """For each run, how far apart the outputs of those of LiteRT's kernel sets are that can run the model."""
    calls, results = [run.call._replace(wanted=list(run.invocation.outputs)) for run in runs], [oracle]
    for other in _RESOLVERS[_RESOLVERS.index(resolver) + 1 :]:
        with suppress(ModelError):
            results.append(litert_process.tensors(model.content, calls, other, outputs_only=True))
    spreads: list[dict[int, float]] = [{} for _ in calls]
    for call, spread, *sets in zip(calls, spreads, *results):
        for index in call.wanted:
            errors = [relative_error(b, a) for a, b in combinations([x[index] for x in sets if index in x], 2)]
            if finite := [error for error in errors if error < np.inf]:
                spread[index] = max(finite)
    return [*spreads]


def _oracle(
    model: ModelFile, calls: Sequence[litert_process.Call], report: Report
) -> Sequence[Mapping[int, np.ndarray]]:
    """LiteRT's tensors, from its reference kernels if they can run the model."""
    operators = [op for graph in model.graphs for op in graph.operators]
    delegated = [op.name for op in operators if op.name == _ONLY_IN_XNNPACK]
    if delegated := delegated + [f"a float16 {op.name}" for op in operators if in_float16(op)]:
        report.resolver = _DEFAULT
        report.notes.append(f"compared with LiteRT's default resolver, the only one that has {delegated[0]}")
    elif any(x.quantization and x.quantization.block_size for op in operators for x in op.inputs):
        report.resolver = _OPTIMISED
        report.notes.append("compared with LiteRT's optimised kernels, the only ones that take blockwise weights")
    try:
        return litert_process.tensors(model.content, calls, report.resolver)
    except ModelError as refusal:
        if report.resolver != _REFERENCE or isinstance(refusal, litert_process.CrashError):
            raise
        report.resolver = _OPTIMISED
        report.notes.append(f"compared with LiteRT's optimised kernels, since with its reference kernels {refusal}")
        return litert_process.tensors(model.content, calls, report.resolver)
