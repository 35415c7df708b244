"""Following elements back through a graph, however a converter has reshaped, transposed and broadcast them."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tflrun.core.ir import Graph, Operand, Operator, Shape
from tflrun.kernels.strides import Axes, chain, collapse, dense, merged, row_major
from tflrun.ops.control import CALL

RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", CALL)


class Mismatch(Exception):
    """The operators are not of the form that a pass looks for."""


def expect(condition: object) -> None:
    if not condition:
        raise Mismatch


def known(axes: Axes | None) -> Axes:
    if axes is None:
        raise Mismatch
    return axes


class Read(NamedTuple):
    """For each element of some tensor, the element of `operand` that `axes` give in row-major order."""

    operand: Operand
    axes: Axes

    @classmethod
    def whole(cls, operand: Operand) -> "Read":
        return cls(operand, dense(operand.size))

    def after(self, outer: Sequence[tuple[int, int]] | None) -> "Read":
        """The same for a tensor that reads the first along `outer`."""
        return Read(self.operand, known(chain(outer, self.axes)))

    @property
    def key(self) -> tuple[int, Axes]:
        return self.operand.index, self.axes


def broadcasting(shape: Shape, wanted: Shape) -> Axes:
    steps = [0 if length == 1 else step for length, step in zip(shape, row_major(shape))]
    return collapse(wanted, [0] * (len(wanted) - len(shape)) + steps)


def rearrangement(op: Operator) -> Axes | None:
    """How the output reads the first input, if the operator does nothing else."""
    if not op.inputs or len(op.outputs) != 1 or not op.output.size:
        return None
    x, y = op.inputs[0], op.output
    steps = row_major(x.shape)
    if op.name in RESHAPES:
        return dense(y.size)
    if op.name == "TRANSPOSE" and op.inputs[1].is_constant:
        return collapse(y.shape, [steps[axis] for axis in op.inputs[1].value.tolist()])
    if op.name == "BROADCAST_TO":
        return broadcasting(x.shape, y.shape)
    if x.rank == y.rank and (
        op.name == "TILE" or (op.name == "CONCATENATION" and all(part.index == x.index for part in op.inputs))
    ):
        return merged([axis for n, m, step in zip(x.shape, y.shape, steps) for axis in ((m // n, 0), (n, step))])
    return None


def number(x: Operand) -> float | None:
    """The value of a constant whose elements are all the same."""
    data = x.data
    return float(data.flat[0]) if data is not None and data.size and (data == data.flat[0]).all() else None


class Matcher:
    """Looks at the operators of a graph that may be rewritten, and collects what replaces them."""

    def __init__(self, graph: Graph, untouched: Collection[str]) -> None:
        self.graph, self.untouched = graph, untouched
        self.producers, self.consumers = graph.producers(), graph.consumers()
        self.position = {op: i for i, op in enumerate(graph.operators)}
        self.operands = dict(graph.operands)
        self._instead: dict[Operator, list[Operator]] = {}

    def usable(self, op: Operator) -> bool:
        plain = op.options.get("fused_activation_function", "NONE") == "NONE"
        return plain and op.name not in self.untouched and op not in self._instead and op.output.size > 0

    def named(self, *names: str) -> list[Operator]:
        """Those with a float32 result."""
        return [op for op in self.graph.operators if op.name in names and op.output.dtype == np.float32]

    def source(self, read: Read) -> Read:
        """The same elements, before they were rearranged."""
        while (op := self.producers.get(read.operand.index)) and self.usable(op):
            if (axes := chain(read.axes, rearrangement(op))) is None:
                break
            read = Read(op.inputs[0], axes)
        return read

    def producer(self, read: Read, *names: str) -> Operator | None:
        op = self.producers.get(read.operand.index)
        return op if op and op.name in names and self.usable(op) else None

    def arguments(self, read: Read, *names: str) -> list[Read]:
        """The sources of the inputs of an elementwise operator, if one of these names gives `read`; else none."""
        if (op := self.producer(read, *names)) is None:
            return []
        return [self.source(Read(x, broadcasting(x.shape, op.output.shape)).after(read.axes)) for x in op.inputs]

    def with_number(self, read: Read, name: str) -> tuple[Read, float] | None:
        """The other argument and the constant, if a commutative operator of this name gives `read`."""
        pair = self.arguments(read, name)
        found = ((a, value) for a, b in zip(pair, pair[::-1]) if (value := number(b.operand)) is not None)
        return next(found, None)

    def unscaled(self, read: Read) -> tuple[Read, float]:
        """What `read` is a constant multiple of, and that factor."""
        read = self.source(read)
        found = self.with_number(read, "MUL")
        if (pair := self.arguments(read, "DIV")) and (divisor := number(pair[1].operand)):
            found = pair[0], 1 / divisor
        if found is None or not math.isfinite(found[1]):
            return read, 1.0
        inner, factor = self.unscaled(found[0])
        return inner, factor * found[1]

    def following(self, op: Operator, names: Collection[str], depth: int) -> list[Operator]:
        """The operators of these names that its result reaches through such or through rearrangements, in order."""
        found, latest = set[Operator](), {op}
        for _ in range(depth):
            readers = {reader for item in latest for reader in self.consumers[item.output.index]} - found
            latest = {x for x in readers if self.usable(x) and (x.name in names or rearrangement(x) is not None)}
            found |= latest
        return sorted((x for x in found if x.name in names), key=self.position.__getitem__)

    def new_operand(self, name: str, shape: Shape) -> Operand:
        index = max(self.operands) + 1
        self.operands[index] = Operand(index, name, np.dtype(np.float32), shape)
        return self.operands[index]

    def new_constant(self, name: str, data: np.ndarray) -> Operand:
        x = self.new_operand(name, data.shape).holding(data)
        self.operands[x.index] = x
        return x

    def covered(self, last: Operator, inputs: Iterable[Operand], seeds: Collection[Operator]) -> tuple[Operator, ...]:
        """The operators between `inputs` and `last` that serve nothing else. All that follow from `seeds` must."""
        ends, region, pending = {x.index for x in inputs}, set[Operator](), [last]
        while pending:
            if (op := pending.pop()) not in region:
                region.add(op)
                pending += [
                    self.producers[x.index] for x in op.inputs if x.index not in ends and x.index in self.producers
                ]
        ordered, unused, tainted = sorted(region, key=self.position.__getitem__), {last}, set(seeds)
        for op in reversed(ordered):
            if all(
                y.index not in self.graph.outputs and unused.issuperset(self.consumers[y.index]) for y in op.outputs
            ):
                unused.add(op)
        for op in ordered:
            if any(self.producers.get(x.index) in tainted for x in op.inputs):
                tainted.add(op)
        expect(tainted <= unused)
        return tuple(op for op in ordered if op in unused)

    def put(self, old: Operator, *new: Operator) -> None:
        self._instead[old] = list(new)

    def rewritten(self) -> Graph:
        operators = tuple(new for op in self.graph.operators for new in self._instead.get(op, [op]))
        return replace(self.graph, operands=self.operands, operators=operators)


def fused(
    name: str, replaces: Sequence[Operator], reads: Sequence[Read | None], output: Operand, options: Mapping[str, Any]
) -> Operator:
    layouts = tuple(read and read.axes for read in reads)
    operands, last = tuple(read and read.operand for read in reads), replaces[-1]
    options = {**options, "layouts": layouts}
    return Operator(last.index, name, operands, (output,), options, home=last.home, replaces=tuple(replaces))
