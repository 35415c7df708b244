"""Reductions over a window that slides along every axis."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import MAX_ELEMENTS, Value, constant
from tflrun.kernels.index.segments import Segments
from tflrun.kernels.strides import row_major
from tflrun.ops.index.combiners import ALL, ANY, BODIES, MAXIMUM, MINIMUM, PRODUCT, SUM, Combination, body_of
from tflrun.ops.index.slices import Spread
from tflrun.ops.registry import NUMBERS, Lowering, define
from tflrun.ops.shape.movement import check_scalar, vector

_FUNCTIONS = dict(enumerate([SUM, PRODUCT, MINIMUM, MAXIMUM, ALL, ANY], 1))
_BODIES = BODIES | dict(zip(["ADD", "MUL", "MINIMUM", "MAXIMUM", "LOGICAL_AND", "LOGICAL_OR"], _FUNCTIONS.values()))
_BODIES |= {"STABLEHLO_AND": ALL, "STABLEHLO_OR": ANY}
_KEEPS = {MAXIMUM: (">=", np.greater_equal), MINIMUM: ("<=", np.less_equal)}  # here a NaN wins once, and then loses


class _Sliding(NamedTuple):
    spread: Spread
    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]

    @property
    def shape(self) -> Shape:
        axes = zip(self.spread.shape, self.sizes, self.strides, self.dilations)
        return tuple(max((n - (size - 1) * dilation - 1) // stride + 1, 0) for n, size, stride, dilation in axes)


def _sliding(op: Operator) -> _Sliding:
    x = op.inputs[0]
    keys = "window_dimensions", "window_strides", "window_dilations"
    if op.name == "REDUCE_WINDOW":
        window = [vector(op, position, key.replace("_", " ")) for position, key in enumerate(keys, 2)]
    else:
        window = [list(op.options.get(key) or [1] * x.rank) for key in keys]
    require(
        all(len(entries) == x.rank and min(entries, default=0) >= 1 for entries in window),
        f"the window's dimensions, strides and dilations {window} do not fit the input {list(x.shape)}",
    )
    padding = op.options.get("padding") or [0, 0] * x.rank
    spread = Spread.of(x.shape, op.options.get("base_dilations") or [1] * x.rank, padding[::2], padding[1::2])
    return _Sliding(spread, *window)


def _named(op: Operator) -> Combination | None:
    return _FUNCTIONS.get(op.options.get("reduce_function", 0)) or body_of(op, _BODIES)


def _combination(op: Operator) -> Combination:
    found = _named(op)
    assert found is not None
    return found.on(op.inputs[0].dtype)


def _infer(op: Operator) -> Shape:
    check_scalar(op.inputs[1], op.inputs[0], "initial value")
    sliding = _sliding(op)
    read = max(math.prod(sliding.spread.shape), math.prod(sliding.sizes) * math.prod(sliding.shape))
    require(read <= MAX_ELEMENTS, f"its windows have more than {MAX_ELEMENTS} elements")
    return sliding.shape


def _reference(op: Operator, x: np.ndarray, initial: np.ndarray, *_: np.ndarray) -> np.ndarray:
    sliding, how = _sliding(op), _combination(op)
    padded = sliding.spread.array(x, initial)

    def combine(a: np.ndarray, tap: Shape) -> np.ndarray:
        axes = zip(tap, sliding.dilations, sliding.strides)
        b = padded[tuple(slice(i * dilation, None, stride) for i, dilation, stride in axes)]
        b = b[tuple(map(slice, sliding.shape))]
        return np.where(_KEEPS[how][1](a, b), a, b) if how in _KEEPS else how.function(a, b)

    return reduce(combine, np.ndindex(*sliding.sizes), initial.reshape(()))


def _lower(op: Operator, ctx: Lowering, x: Value, initial: Value, *_: Value) -> Value:
    sliding, how = _sliding(op), _combination(op)
    padded, count = ctx.store(sliding.spread.value(x, initial)), math.prod(sliding.sizes)
    shape, steps = (*sliding.sizes, *sliding.shape), (*sliding.dilations, *sliding.strides)
    taps = padded.restride(shape, [step * unit for step, unit in zip(steps, row_major(padded.shape) * 2)])
    base = initial.reshape(()).broadcast((1, op.output.size))
    inputs = constant([0, count], np.int32), base, taps.reshape((count, op.output.size))
    return Segments(base.shape, x.dtype, inputs, f"a {_KEEPS[how][0]} b ? a : b" if how in _KEEPS else how.expression)


def _refuses(op: Operator) -> str | None:
    found = _named(op)
    if found is None:
        return "a body that is not one sum, product, maximum, minimum, AND or OR"
    return "AND or OR of numbers" if found in (ALL, ANY) and op.inputs[0].dtype != np.bool_ else None


for _name, _count in (("REDUCE_WINDOW", 5), ("STABLEHLO_REDUCE_WINDOW", 2)):
    define(
        _name,
        (*NUMBERS, "bool"),
        _infer,
        _reference,
        _lower,
        inputs=(_count, _count),
        host_inputs=tuple(range(2, _count)),
        refuses=_refuses,
    )
