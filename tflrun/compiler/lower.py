"""From a specialised graph to steps, each of which stores one value."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from tflrun.core.ir import Graph, Operator
from tflrun.kernels.elementwise.narrow import narrow_constant
from tflrun.kernels.expr import Storage, Value, View, constant
from tflrun.ops import REGISTRY
from tflrun.ops.reference import blaming


@dataclass(frozen=True, eq=False)
class Step:
    value: Value
    output: View
    operators: tuple[Operator, ...] = ()  # those whose work it does
    plain: bool = False
    estimate: float = 0  # of its microseconds, set by fusion

    def describe(self) -> list[str]:
        return [f"{op.name} #{f'{op.home}.' if op.home else ''}{op.index}" for op in self.operators] or ["copy"]


@dataclass
class Program:
    """Steps in an order in which they can run. Each element of a storage is written once."""

    inputs: list[View]
    outputs: list[View]
    steps: list[Step] = field(default_factory=list)
    faults: dict[Storage, str] = field(default_factory=dict)  # a flag, and the error to raise if it is set
    kept: frozenset[Storage] = frozenset()  # those inputs and outputs that stay on the device
    carried: dict[Storage, Storage] = field(default_factory=dict)  # for a kept input, the output that it is next time

    def crossing(self, views: Sequence[View]) -> list[Storage]:
        """The storages of those inputs or outputs that the host reads or writes."""
        return [view.storage for view in views if view.storage not in self.kept]


@dataclass
class _Lowering:
    program: Program
    op: Operator
    plain: bool

    def _emit(self, value: Value, output: Value) -> None:
        assert isinstance(output, View) and (value.size, value.dtype) == (output.size, output.dtype), self.op
        if value.size:
            self.program.steps.append(Step(value, output, (self.op,), self.plain))

    def store(self, value: Value) -> View:
        if isinstance(value, View) and not self.plain:
            return value
        output = View.empty(value.shape, value.dtype)
        self._emit(value, output)
        return output

    def concatenate(self, parts: Sequence[Value], axis: int) -> View:
        shape, lengths = list(parts[0].shape), [part.shape[axis] for part in parts]
        shape[axis] = sum(lengths)
        whole = View.empty(shape, parts[0].dtype)
        for part, start, length in zip(parts, accumulate(lengths, initial=0), lengths):
            self._emit(part, whole.slice(axis, start, length))
        return whole

    def fault(self, reason: str) -> View:
        flag = Storage(4, shared=True)
        self.program.faults[flag] = f"{self.op}: {reason}"
        return View.of(flag, (), np.int32)


def lower(
    graph: Graph, simple: Collection[str] = (), kept: Collection[int] = (), carried: Mapping[int, int] = {}
) -> Program:
    """Operators named in `simple` get plain steps. `kept` and `carried` are `Program`'s, by the tensors' indices."""

    def fresh(indices: Sequence[int]) -> list[View]:
        return [View.empty(graph.operands[i].shape, graph.operands[i].dtype) for i in indices]

    program = Program(fresh(graph.inputs), fresh(graph.outputs))
    views = dict(zip(graph.inputs, program.inputs))
    edges = zip(graph.inputs + graph.outputs, program.inputs + program.outputs)
    program.kept = frozenset(view.storage for index, view in edges if index in kept)
    ends = dict(zip(graph.outputs, program.outputs))
    program.carried = {views[before].storage: ends[after].storage for before, after in carried.items()}

    def view(index: int) -> View:
        if index not in views:
            views[index] = constant(graph.operands[index].value)
        return views[index]

    for op in graph.operators:
        lowering = _Lowering(program, op, op.name in simple)
        results: Value | Sequence[Value] = [View.empty(x.shape, x.dtype) for x in op.outputs]
        if any(operand.size for operand in op.outputs):
            lowered = REGISTRY[op.name].lower
            assert lowered is not None, f"{op} was not folded"
            with blaming(op), np.errstate(all="ignore"):
                narrow = [i for i in REGISTRY[op.name].weights if (x := op.optional(i)) and x.is_constant]
                inputs = [
                    x and (narrow_constant(x) if i in narrow else view(x.index)) for i, x in enumerate(op.operands)
                ]
                results = lowered(op, lowering, *inputs)
        for operand, value in zip(op.outputs, [results] if isinstance(results, Value) else results):
            views[operand.index] = lowering.store(value.reshape(operand.shape))
    program.steps += [Step(view(i), output) for i, output in zip(graph.outputs, program.outputs) if output.size]
    return program
