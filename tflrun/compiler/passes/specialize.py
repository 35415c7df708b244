"""Specialising a functionalised graph for given input shapes: shape inference, constant folding and inlining."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from tflrun.compiler.passes.support import lack, refusal
from tflrun.core import limits
from tflrun.core.ir import Graph, Operand, Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import MAX_ELEMENTS
from tflrun.ops import reference
from tflrun.ops.control import BRANCHES, CALL, TRIM, chosen
from tflrun.ops.registry import definition_of
from tflrun.ops.shape.windows import as_window

_SMALL = 4096  # elements of a result that is always folded
_FOLDED_BYTES = 256 << 20  # what folding may make, on top of `_FOLDED_GROWTH` times the constants that it starts from
_FOLDED_GROWTH = 16
_UNROLLED_OPERATORS = 2_000  # a loop that needs more operators, iterations or bytes of constants stays a loop
_UNROLLED_BYTES = 64 << 20
_UNROLLED_ITERATIONS = 512
_UNROLLING_WORK = 30_000  # operators visited, after which no further loop is unrolled


class Specialized(NamedTuple):
    """`graph` has the operators whose shapes are known; the others are `waiting`, in order.

    They wait for the values of the tensors in `pending`, or for the results of the `blocking` operators,
    which the host has to drive.
    """

    graph: Graph
    pending: tuple[int, ...]
    blocking: tuple[Operator, ...]
    waiting: tuple[Operator, ...]


def specialize(
    graph: Graph,
    shapes: Mapping[int, Shape],
    known: Mapping[int, np.ndarray],
    dtypes: Mapping[int, np.dtype] = {},
    unrolls: bool = True,
) -> Specialized:
    """`shapes` has the shape of each input, and `dtypes` its type if that differs. Those in `known` are constants."""
    worker = _Specializer(graph, unrolls)
    for index, shape in shapes.items():
        x = graph.operands[index]
        worker.operands[index] = replace(x, shape=shape, dtype=dtypes.get(index, x.dtype), stored=known.get(index))
    worker.visit(graph.operators)
    fixed = replace(graph, operands=worker.operands, operators=tuple(worker.operators))
    return Specialized(fixed, tuple(dict.fromkeys(worker.pending)), tuple(worker.blocking), tuple(worker.waiting))


def _inferred(op: Operator) -> Operator:
    definition = definition_of(op)
    if definition.result_type:
        dtype = definition.result_type(op)
    else:
        dtype = op.inputs[definition.main].dtype
        require(all(x.dtype == dtype for x in op.outputs), f"its input is {dtype}, but its output {op.output.dtype}")
    shapes = definition.infer(op)
    shapes = shapes if isinstance(shapes, list) else [shapes]
    require(len(shapes) == len(op.outputs), f"it has {len(op.outputs)} outputs instead of {len(shapes)}")
    dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shapes)
    outputs = tuple(
        replace(x, shape=s, dtype=t, stored=None, packed=None) for x, s, t in zip(op.outputs, shapes, dtypes)
    )
    for x in (*op.inputs, *outputs):
        large = x.size > MAX_ELEMENTS or (not x.size and np.prod([float(n or 1) for n in x.shape]) > MAX_ELEMENTS)
        require(not large, f"the tensor {x.describe()} has more than {MAX_ELEMENTS} elements")
        require(x.rank <= limits.MOST_AXES, f"a tensor would have {x.rank} axes")
    return replace(op, outputs=outputs)


def _constants(graph: Graph) -> dict[int, Operand]:
    """The graph's constants. An empty tensor that nothing writes counts as one."""
    written = {*graph.producers(), *graph.inputs}
    given = (x for x in graph.operands.values() if x.index not in written and (x.is_constant or not x.size))
    return {x.index: x.holding(np.empty(x.shape, x.dtype)) if not x.is_constant else x for x in given}


def _dequantizes_constant(op: Operator) -> bool:
    """Whether `op` dequantises a constant. Its result stays narrow: layers unpack their weights as they load them."""
    widens = op.name == "CAST" and (op.inputs[0].dtype, op.output.dtype) == (np.float16, np.float32)
    return (widens or op.name == "DEQUANTIZE") and op.inputs[0].is_constant


def _bytes(operands: Iterable[Operand]) -> int:
    return sum(x.size * x.dtype.itemsize for x in operands)


class _Specializer:
    def __init__(self, graph: Graph, unrolls: bool) -> None:
        self.unrolls, self.operands = unrolls, _constants(graph)
        self.operators: list[Operator] = []
        self.pending: list[int] = []
        self.blocking: list[Operator] = []
        self.waiting: list[Operator] = []
        self.indices = count(max(graph.operands, default=0) + 1)  # for inlined tensors
        self.visited = self.inlined_bytes = 0
        self.room = _FOLDED_BYTES + _FOLDED_GROWTH * _bytes(self.operands.values())

    def bound(self, x: Operand) -> Operand:
        """A called graph may read a tensor with a quantisation of its own."""
        found = self.operands[x.index]
        return found if found.quantization is x.quantization else replace(found, quantization=x.quantization)

    def visit(self, operators: Iterable[Operator]) -> None:
        for declared in operators:
            self.visited += 1
            if any(x.index not in self.operands for x in declared.inputs):
                self.waiting.append(declared)
                continue
            op = replace(declared, operands=tuple(x and self.bound(x) for x in declared.operands))
            retyped = any(a.dtype != b.dtype for a, b in zip(op.inputs, declared.inputs))
            if retyped and op.name != TRIM and not op.replaces and (missing := lack(op)):
                raise refusal({missing})
            with reference.blaming(op):
                self.place(op)

    def place(self, op: Operator) -> None:
        if op.name == TRIM:
            self.trim(op)
        elif op.graphs and op.name == CALL:
            self.forward(op, self.inline(op.graphs[0], op.inputs))
        elif op.graphs and op.name in BRANCHES:
            if not self.waits(op, (0,)):
                self.forward(op, self.inline(op.graphs[chosen(op)], op.inputs[1:]))
        elif op.graphs and op.name == "WHILE":
            if not (self.unrolls and self.unrolled(op)):
                self.blocking.append(op)
        elif op.name == "STRIDED_SLICE" and (parts := as_window(op, self.indices)):
            self.visit(parts)
        elif not (definition_of(op).on_device or definition_of(op).builtin):
            self.blocking.append(op)
        elif not self.waits(op, definition_of(op).deciding(op)):
            self.compute(_inferred(op))

    def waits(self, op: Operator, positions: Iterable[int]) -> bool:
        if unknown := [x.index for i in positions if (x := op.optional(i)) and not x.is_constant]:
            self.pending += unknown
            self.waiting.append(op)
        return bool(unknown)

    def compute(self, op: Operator) -> None:
        definition = definition_of(op)
        if _dequantizes_constant(op):
            self.operands[op.output.index] = replace(op.output, stored=op.inputs[0].stored, narrow=op.inputs[0])
        elif definition.shape_only or (
            definition.constant_foldable and all(x.is_constant for x in op.inputs) and self.affords(op)
        ):
            results = reference.evaluate(op, [x.data if x else None for x in op.operands])
            self.operands |= {x.index: x.holding(result) for x, result in zip(op.outputs, results)}
        elif definition.on_host(op):
            limits.enforce("memory_bytes", _bytes(op.outputs), f"{op} needs {{}} bytes")
            self.blocking.append(op)
        else:
            self.operands |= {x.index: x for x in op.outputs}
            self.operators.append(op)

    def affords(self, op: Operator) -> bool:
        """Whether there is room to constant-fold `op`. If not, it runs on the device like any other."""
        size = _bytes(op.outputs)
        if definition_of(op).lower is None:
            limits.enforce("memory_bytes", size, f"{op} needs {{}} bytes")
        elif size > self.room and sum(x.size for x in op.outputs) > _SMALL:
            return False
        self.room -= size
        return True

    def trim(self, op: Operator) -> None:
        x, rows = op.inputs
        if not x.is_constant or not rows.is_constant:
            self.blocking.append(op)
        else:
            self.operands[op.output.index] = op.output.holding(x.value[: rows.value.item()])

    def inline(self, graph: Graph, arguments: Sequence[Operand]) -> list[Operand]:
        """Visit a copy of the graph's operators that reads `arguments`, and return its outputs."""
        passed = {index: x.index for index, x in zip(graph.inputs, arguments)}
        constants = _constants(graph)
        table = {
            i: replace(constants.get(i, x), index=passed[i] if i in passed else next(self.indices))
            for i, x in graph.operands.items()
        }
        self.visited += len(table) // 8
        self.operands |= {table[i].index: table[i] for i in constants}
        self.inlined_bytes += _bytes(constants.values())
        self.room += _FOLDED_GROWTH * min(_bytes(constants.values()), max(_UNROLLED_BYTES - self.inlined_bytes, 0))
        self.visit(
            replace(
                op,
                operands=tuple(x and table[x.index] for x in op.operands),
                outputs=tuple(table[x.index] for x in op.outputs),
            )
            for op in graph.operators
        )
        return [table[index] for index in graph.outputs]

    def forward(self, op: Operator, results: Sequence[Operand]) -> None:
        self.visit(replace(op, operands=(x,), outputs=(y,), graphs=()) for x, y in zip(results, op.outputs))

    def unrolled(self, op: Operator) -> bool:
        """Inline every iteration of a loop whose predicates all follow from constants, if that stays small."""
        (predicate, *tensors), positions = op.inputs, op.options["loop_carried"]
        lists: list[list] = [self.operators, self.pending, self.blocking, self.waiting]
        marks, inlined, known = [*map(len, lists)], self.inlined_bytes, len(self.operands)
        carried = _bytes(x for x in tensors if x.is_constant)
        for _ in range(min(_UNROLLED_ITERATIONS, limits.limit("loop_iterations")) + 1):
            if (now := self.operands.get(predicate.index)) is None or not now.is_constant:
                break
            require(now.size == 1 and now.dtype == np.bool_, f"its condition must be one bool, not {now.describe()}")
            if not now.value.item():
                self.forward(op, [tensors[i] for i in positions])
                return True
            small = len(self.operators) + len(self.waiting) - marks[0] - marks[3] < _UNROLLED_OPERATORS
            if not small or self.visited > _UNROLLING_WORK or self.inlined_bytes - inlined > _UNROLLED_BYTES:
                break
            self.inlined_bytes += carried
            predicate, *moved = self.inline(op.graphs[0], tensors)
            for position, x in zip(positions, moved):
                tensors[position] = x
        for items, mark in zip(lists, marks):
            del items[mark:]
        while len(self.operands) > known:
            self.operands.popitem()
        self.inlined_bytes = inlined
        return False
