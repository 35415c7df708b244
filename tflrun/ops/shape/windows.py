"""A STRIDED_SLICE whose bounds come from data, as a window of whose bounds the host needs only the size.

So `x[i:i+4]` takes one plan for all `i` at which it has four elements.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tflrun.core.ir import STRING, Operand, Operator
from tflrun.kernels.expr import Value, apply, constant
from tflrun.kernels.index.gather import take
from tflrun.ops.registry import FUSED, Definition, Lowering
from tflrun.ops.shape.movement import assuming, marked, slices

BOUNDS = "SLICE_BOUNDS"  # of (begin, end): where the window starts on each axis, or with the option `sizes` its size
_INT32 = np.dtype(np.int32)


class _Axis(NamedTuple):
    """The window takes all of one that has neither bound."""

    length: int
    entry: int = 0  # in `begin` and `end`
    has_begin: bool = False
    has_end: bool = False


def _bounds(op: Operator, begin: np.ndarray, end: np.ndarray) -> np.ndarray:
    found = []
    for length, entry, has_begin, has_end in op.options["axes"]:
        first = range(length)[int(begin[entry]) if has_begin else 0 :].start
        stop = int(end[entry]) + first * op.options["offset"] if has_end else length
        found.append(len(range(length)[first:stop]) if op.options["sizes"] else first)
    return np.array(found)


def _lower_bounds(op: Operator, ctx: Lowering, begin: Value, end: Value) -> Value:
    lengths, entries, has_begin, has_end = (constant(column, _INT32) for column in zip(*op.options["axes"]))

    def clamped(bound: str) -> str:
        return f"CLAMP({bound} < 0 ? {bound} + x1 : {bound}, 0, x1)"

    first = apply(f"x2 ? {clamped('(long)x0')} : 0", _INT32, take(begin, entries), lengths, has_begin)
    if not op.options["sizes"]:
        return first
    stop = clamped("((long)x0 + x3)" if op.options["offset"] else "(long)x0")
    return apply(f"MAX((x2 ? {stop} : x1) - x3, 0)", _INT32, take(end, entries), lengths, has_end, first)


FUSED[BOUNDS] = Definition(
    BOUNDS, (), lambda op: (len(op.options["axes"]),), _bounds, _lower_bounds, (2, 2), result_type=lambda op: _INT32
)


def as_window(op: Operator, indices: Iterator[int]) -> list[Operator]:
    """The operators that take the place of `op`, or none if its `begin` is known or it runs backwards.

    The last is `op` itself, which is left to take the steps and the single indices. New tensors get the `indices`.
    """
    x, begin, end, strides = op.inputs
    if begin.is_constant or not strides.is_constant or x.dtype == STRING:
        return []
    ranged = {
        axis: _Axis(x.shape[axis], entry, not marked(op, "begin", entry), not marked(op, "end", entry))
        for axis, entry in slices(assuming(op)).ranged.items()
    }
    bounded = [axis.entry for axis in ranged.values() if axis.has_begin or axis.has_end]
    if not bounded or any(strides.value[entry] < 0 for entry in bounded):
        return []
    axes = tuple(ranged.get(axis, _Axis(length)) for axis, length in enumerate(x.shape))
    starts, sizes = (Operand(next(indices), f"{op.output.name} ({what})", _INT32, ()) for what in ("start", "size"))
    window = Operand(next(indices), f"{op.output.name} (window)", x.dtype, x.shape, x.quantization)
    options = {"axes": axes, "offset": bool(op.options.get("offset"))}
    bounds = replace(op, name=BOUNDS, operands=(begin, end), replaces=(op,))
    taken = sum(1 << entry for entry in bounded)
    masks = {key: op.options.get(key, 0) | taken for key in ("begin_mask", "end_mask")}
    return [
        replace(bounds, outputs=(starts,), options=options | {"sizes": False}),
        replace(bounds, outputs=(sizes,), options=options | {"sizes": True}),
        replace(op, name="SLICE", operands=(x, starts, sizes), outputs=(window,), options={}),
        replace(op, operands=(window, begin, end, strides), options={**op.options, **masks, "offset": False}),
    ]
