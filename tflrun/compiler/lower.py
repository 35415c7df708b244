"""From a specialised graph to steps, each of which stores one value."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from tflrun.core.ir import Graph, Operator
from tflrun.kernels.elementwise.narrow import narrow_constant
from tflrun.kernels.expr import Displaced, Storage, Value, View, constant
from tflrun.kernels.target import Target
from tflrun.ops.reference import blaming
from tflrun.ops.registry import definition_of


@dataclass(frozen=True, eq=False)
class Step:
    value: Value
    output: View
    operators: tuple[Operator, ...] = ()  # those whose work it does
    plain: bool = False
    estimate: float = 0  # of its microseconds, set by fusion
    overwrites: bool = False  # whether it changes an input in place, so that it must follow all earlier users of that

    def describe(self) -> list[str]:
        return [f"{op.name} #{f'{op.home}.' if op.home else ''}{op.index}" for op in self.operators] or ["copy"]


def sources(step: Step) -> list[Storage]:
    """The storages that a step reads, other than constants."""
    return list(dict.fromkeys(view.storage for view in step.value.views if view.storage.data is None))


@dataclass
class Interface:
    """What passes into and out of a plan. Inputs and outputs go by their tensors' indices."""

    inputs: dict[int, View]
    outputs: dict[int, View]
    resident: frozenset[int] = frozenset()  # those inputs and outputs that stay on the device
    carried: Mapping[int, int] = field(default_factory=dict)  # for a resident input, the output that it is next time
    error_flags: dict[Storage, str] = field(default_factory=dict)  # each with the error to raise if it is set
    # The inputs and outputs in a caller's device memory, each with the first of them that has the same memory.
    external: Mapping[int, int] = field(default_factory=dict)

    def host_io(self, views: Mapping[int, View]) -> dict[int, View]:
        """Those of the inputs or outputs that the host writes or reads."""
        return {i: view for i, view in views.items() if i not in self.resident and i not in self.external}

    @property
    def boundary(self) -> set[Storage]:
        return {view.storage for view in (*self.inputs.values(), *self.outputs.values())}


@dataclass
class Lowered(Interface):
    """Steps in an order that they can run in. Each element of a storage is written once, unless a step `overwrites`."""

    steps: list[Step] = field(default_factory=list)
    updates: dict[Storage, tuple[View, Displaced]] = field(default_factory=dict)  # results that are a base and a patch


@dataclass
class _Lowering:
    lowered: Lowered
    op: Operator
    plain: bool
    target: Target
    derived: dict[Hashable, View]  # shared by all operators

    def _emit(self, value: Value, output: Value) -> None:
        assert isinstance(output, View) and (value.size, value.dtype) == (output.size, output.dtype), self.op
        if value.size:
            self.lowered.steps.append(Step(value, output, self.op.replaces or (self.op,), self.plain))

    def store(self, value: Value) -> View:
        if isinstance(value, View) and not self.plain:
            return value
        output = View.empty(value.shape, value.dtype)
        self._emit(value, output)
        return output

    def store_once(self, x: Value, purpose: object, make: Callable[[], Value]) -> View:
        key = (x.key if isinstance(x, View) and not self.plain else x), purpose
        if key not in self.derived:
            self.derived[key] = self.store(make())
        return self.derived[key]

    def concatenate(self, parts: Sequence[Value], axis: int) -> View:
        shape, lengths = list(parts[0].shape), [part.shape[axis] for part in parts]
        shape[axis] = sum(lengths)
        whole = View.empty(shape, parts[0].dtype)
        for part, start, length in zip(parts, accumulate(lengths, initial=0), lengths):
            self._emit(part, whole.slice(axis, start, length))
        return whole

    def update(self, result: Value, base: Value, patch: Displaced) -> View:
        output = self.store(result)
        if isinstance(base, View) and base.whole and not self.plain:
            self.lowered.updates[output.storage] = base, patch
        return output

    def error_flag(self, reason: str) -> View:
        flag = Storage(4, is_error_flag=True)
        self.lowered.error_flags[flag] = f"{self.op}: {reason}"
        return View.of(flag, (), np.int32)


def lower(
    graph: Graph,
    target: Target,
    simple: Collection[str] = (),
    resident: Collection[int] = (),
    carried: Mapping[int, int] = {},
    external: Mapping[int, int] = {},
) -> Lowered:
    """Operators named in `simple` get plain steps. `resident`, `carried` and `external` are `Lowered`'s."""

    def fresh(indices: Sequence[int]) -> dict[int, View]:
        views = {i: View.empty(graph.operands[i].shape, graph.operands[i].dtype) for i in indices}
        shared = (i for i in indices if i in external and target.batch > 1 and target.shares_external)
        return views | {i: replace(views[i], storage=replace(views[i].storage, is_shared=True)) for i in shared}

    lowered = Lowered(fresh(graph.inputs), fresh(graph.outputs), frozenset(resident), carried, external=external)
    for index, given in lowered.inputs.items():
        if (first := external.get(index, index)) != index:
            lowered.inputs[index] = View.of(lowered.inputs[first].storage, given.shape, given.dtype)
    views, derived = dict(lowered.inputs), dict[Hashable, View]()

    def view(index: int) -> View:
        if index not in views:
            views[index] = constant(graph.operands[index].value)
        return views[index]

    for op in graph.operators:
        lowering = _Lowering(lowered, op, op.name in simple, target, derived)
        results: Value | Sequence[Value] = [View.empty(x.shape, x.dtype) for x in op.outputs]
        if any(operand.size for operand in op.outputs):
            lower_operator = definition_of(op).lower
            assert lower_operator is not None, f"{op} was not folded"
            with blaming(op), np.errstate(all="ignore"):
                narrow = [i for i in definition_of(op).weights if (x := op.optional(i)) and x.is_constant]
                inputs = [
                    x and (narrow_constant(x) if i in narrow else view(x.index)) for i, x in enumerate(op.operands)
                ]
                results = lower_operator(op, lowering, *inputs)
        for operand, value in zip(op.outputs, [results] if isinstance(results, Value) else results):
            views[operand.index] = lowering.store(value.reshape(operand.shape))
    lowered.steps += [Step(view(index), output) for index, output in lowered.outputs.items() if output.size]
    return lowered
