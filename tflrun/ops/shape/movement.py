"""Operators that only rearrange elements. Most become views and launch nothing."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operand, Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant, data_of
from tflrun.kernels.index.gather import windows
from tflrun.kernels.window.pad import pad
from tflrun.ops import quantized as q
from tflrun.ops.registry import (
    MANY,
    MOVABLE,
    NUMBERS,
    Lowering,
    define,
    index_type,
    integers,
    normal_axis,
    same_types,
    single,
)

ANY_TYPE = (*MOVABLE, "float64", "uint16", "uint32", "uint64", "complex64")


def vector(op: Operator, position: int, what: str, length: int | None = None) -> list[int]:
    values = integers(op.inputs[position], what)
    require(
        np.ndim(values) == 1 and length in (None, len(values)),
        f"the {what} {values} must be a list that fits the input",
    )
    return values


def lengths(op: Operator, position: int, what: str, length: int | None = None) -> Shape:
    values = vector(op, position, what, length)
    require(min(values, default=0) >= 0, f"the {what} {values} must not be negative")
    return tuple(values)


def check_scalar(operand: Operand, like: Operand, what: str) -> None:
    same_types([like, operand])
    require(operand.size == 1, f"the {what} must be one number, not {operand.describe()}")


def assuming(op: Operator, *arrays: np.ndarray) -> Operator:
    """`op` as if the inputs after its first were constants: these arrays, or else zeros where they are not known."""
    x, *rest = op.inputs
    arrays = arrays or tuple(y.value if y.is_constant else np.zeros(y.shape, y.dtype) for y in rest)
    return replace(
        op, operands=(x, *(replace(y, stored=array, packed=None, narrow=None) for y, array in zip(rest, arrays)))
    )


def _reshaping(name: str, infer: Callable[[Operator], Shape], **details: Any) -> None:
    define(name, ANY_TYPE, infer, lambda op, x, *_: x, lambda op, ctx, x, *_: x, **details)


def _infer_reshape(op: Operator) -> Shape:
    x, given = op.inputs[0], op.optional(1)
    if given is not None and given.rank == 1 and given.dtype == np.int32:
        wanted = integers(given, "shape")
    else:
        wanted = list(op.options.get("new_shape", ()))
        wanted = [] if wanted == [0] else wanted  # how old files write a scalar's shape
    problem = f"the input {list(x.shape)} cannot take the shape {wanted}"
    require(wanted.count(-1) <= 1 and min(wanted, default=0) >= -1, problem)
    # With empty axes on both sides, the open length follows from the others.
    total = math.prod(n for n in x.shape if n or 0 not in wanted)
    shape = tuple(total // math.prod(n for n in wanted if n > 0) if n == -1 else n for n in wanted)
    require(math.prod(shape) == x.size, problem)
    return shape


def _infer_squeeze(op: Operator) -> Shape:
    shape = op.inputs[0].shape
    named = {normal_axis(axis, len(shape)) for axis in op.options.get("squeeze_dims", ())}
    require(
        all(shape[axis] == 1 for axis in named), f"the axes {sorted(named)} of {list(shape)} are not all of length 1"
    )
    return tuple(n for axis, n in enumerate(shape) if (axis not in named if named else n != 1))


def _infer_expand_dims(op: Operator) -> Shape:
    shape = op.inputs[0].shape
    axis = normal_axis(single(op.inputs[1], "axis"), len(shape) + 1)
    return (*shape[:axis], 1, *shape[axis:])


_reshaping("RESHAPE", _infer_reshape, inputs=(1, 2), host_inputs=(1,))
_reshaping("SQUEEZE", _infer_squeeze)
_reshaping("EXPAND_DIMS", _infer_expand_dims, inputs=(2, 2), host_inputs=(1,))


define(
    "SHAPE",
    ANY_TYPE,
    lambda op: (op.inputs[0].rank,),
    lambda op, *_: np.array(op.inputs[0].shape),
    None,
    result_type=lambda op: index_type(op, "out_type"),
    shape_only=True,
)


def marked(op: Operator, mask: str, entry: int) -> bool:
    return bool(op.options.get(f"{mask}_mask", 0) >> entry & 1)


class Slices(NamedTuple):
    ranges: list[range]  # the indices that it takes from each axis of its input
    shape: Shape
    shrunk: dict[int, int]  # for each axis that goes away, its entry in `begin`
    ranged: dict[int, int]  # the same for each axis that has a start, a stop and a step


def slices(op: Operator) -> Slices:
    shape = op.inputs[0].shape
    begin, end, strides = (integers(x, name) for x, name in zip(op.inputs[1:], ("begin", "end", "strides")))
    described = f"begin {begin}, end {end} and strides {strides}"
    require(
        np.ndim(begin) == 1 and np.shape(begin) == np.shape(end) == np.shape(strides),
        f"{described} must be equally long",
    )
    require(0 not in strides, f"the strides {strides} must not be 0")
    has = partial(marked, op)
    used = sum(not has("ellipsis", i) and not has("new_axis", i) for i in range(len(begin)))
    require(used <= len(shape), f"{described} have too many entries for the input {list(shape)}")
    ranges: list[range] = []
    result: list[int] = []
    shrunk, ranged, spare = {}, {}, len(shape) - used
    for i, (start, stop, step) in enumerate(zip(begin, end, strides)):
        if has("ellipsis", i):
            skipped, spare = shape[len(ranges) :][:spare], 0
            ranges += map(range, skipped)
            result += skipped
        elif has("new_axis", i):
            result.append(1)
        else:
            whole = range(shape[len(ranges)])
            first = whole[None if has("begin", i) else start :: step].start
            if has("shrink_axis", i):
                require(first in whole, f"the index {start} is outside an axis of length {len(whole)}")
                shrunk[len(ranges)] = i
                ranges.append(range(first, first + 1))
                continue
            ranged[len(ranges)] = i
            stop = first + stop if op.options.get("offset") else stop
            ranges.append(range(first, whole[: None if has("end", i) else stop : step].stop, step))
            result.append(len(ranges[-1]))
    rest = shape[len(ranges) :]
    return Slices([*ranges, *map(range, rest)], (*result, *rest), shrunk, ranged)


def _deciding_slices(op: Operator) -> tuple[int, ...]:
    """`begin` and `end` can stay on the device if they only pick single indices, as in x[:, t]."""
    strides = op.inputs[3].data

    def fixed(entry: int, step: int) -> bool:
        has = partial(marked, op, entry=entry)
        if has("ellipsis") or has("new_axis"):
            return True
        return step == 1 and not has("begin") if has("shrink_axis") else has("begin") and has("end")

    if strides is None or len({x.shape for x in op.inputs[1:]}) > 1 or op.options.get("offset"):
        return 1, 2, 3
    return (3,) if all(map(fixed, range(strides.size), strides.flat)) else (1, 2, 3)


def _lower_strided_slice(op: Operator, ctx: Lowering, x: Value, begin: Value, *_: Value) -> Value:
    ranges, _shape, shrunk, _ranged = slices(assuming(op))
    if not op.inputs[1].is_constant and shrunk:
        limits = np.zeros(begin.size, np.int32)
        limits[list(shrunk.values())] = [x.shape[axis] for axis in shrunk]
        start = "!x1 ? 0 : x0 >= x1 ? fail(flag) : x0 < 0 ? MAX(x0 + x1, 0) : x0"
        begin = ctx.store(
            apply(start, np.int32, begin, constant(limits), flag=ctx.error_flag("an index is outside its axis"))
        )
        starts = {axis: begin.slice(0, entry, 1) for axis, entry in shrunk.items()}
        sizes = [1 if axis in shrunk else n for axis, n in enumerate(x.shape)]
        x = windows(x, sizes, 1, starts).reshape(sizes)
    return x.select(ranges)


define(
    "STRIDED_SLICE",
    ANY_TYPE,
    lambda op: slices(assuming(op)).shape,
    lambda op, x, *rest: x[np.ix_(*slices(assuming(op, *rest)).ranges)],
    _lower_strided_slice,
    inputs=(4, 4),
    host_inputs=_deciding_slices,
)


def paddings_of(op: Operator) -> list[list[int]]:
    x, paddings = op.inputs[0], integers(op.inputs[1], "paddings")
    require(op.inputs[1].shape == (x.rank, 2), f"the paddings {paddings} must have the shape [{x.rank}, 2]")
    require(np.min(paddings, initial=0) >= 0, f"the paddings {paddings} must not be negative")
    return paddings


def padded_shape(op: Operator) -> Shape:
    return tuple(n + sum(pair) for n, pair in zip(op.inputs[0].shape, paddings_of(op)))


def _infer_pad(op: Operator) -> Shape:
    if fill := op.optional(2):
        check_scalar(fill, op.inputs[0], "padding value")
    else:
        q.check_stored_zero(op.output)
    return padded_shape(op)


def _pad(op: Operator, x: np.ndarray, _: np.ndarray, fill: np.ndarray | None = None) -> np.ndarray:
    return (
        np.pad(x, paddings_of(op), constant_values=q.stored_zero(op.output) if fill is None else fill.item())
        if x.ndim
        else x
    )


def _lower_pad(op: Operator, ctx: Lowering, x: Value, _: Value, fill: Value | None = None) -> Value:
    if fill is None:
        return pad(x, paddings_of(op), q.stored_zero(op.output))
    if (known := data_of(fill)) is not None:
        return pad(x, paddings_of(op), known.item())
    inside = pad(constant(True).broadcast(x.shape), paddings_of(op))
    return apply("x0 ? x1 : x2", x.dtype, inside, pad(x, paddings_of(op)), fill.reshape(()))


for _name in ("PAD", "PADV2"):
    define(_name, MOVABLE, _infer_pad, _pad, _lower_pad, inputs=(2, 3), host_inputs=(1,))


def _join_axis(op: Operator) -> int:
    return normal_axis(op.options.get("axis", 0), max(op.inputs[0].rank + (op.name == "PACK"), 1))


def _check_joined(op: Operator) -> None:
    same_types(op.inputs)
    if op.output.dtype == np.int8:
        require(
            all(q.same_quantization(x, op.output) for x in op.inputs), "int8 inputs must be quantised as the output is"
        )


def _infer_concatenation(op: Operator) -> Shape:
    _check_joined(op)
    require(op.activation == "NONE", "it cannot have a fused activation")
    axis, shapes = _join_axis(op), [x.shape or (1,) for x in op.inputs]
    others = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    require(len(others) == 1, f"the shapes {[list(shape) for shape in shapes]} differ outside axis {axis}")
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _requantizing_table(x: Operand, output: Operand) -> np.ndarray | None:
    """What CONCATENATION makes of each value of a uint8 input that is not quantised as the output is."""
    if x.dtype != np.uint8 or q.same_quantization(x, output):
        return None
    q.check_scales(x, output)
    ratio = np.float32(x.scale) * (1 / np.float32(output.scale))
    steps = np.arange(256, dtype=np.float32) * ratio + np.float32(-x.zero_point) * ratio
    return fixed_point.saturate(fixed_point.round_away(steps) + output.zero_point, np.uint8)


def _concatenation(op: Operator, *xs: np.ndarray) -> np.ndarray:
    tables = [_requantizing_table(x, op.output) for x in op.inputs]
    return np.concatenate([np.atleast_1d(x if t is None else t[x]) for x, t in zip(xs, tables)], _join_axis(op))


def _lower_concatenation(op: Operator, ctx: Lowering, *xs: Value) -> Value:
    tables = [_requantizing_table(x, op.output) for x in op.inputs]
    parts = [x if t is None else q.looked_up(x, t) for x, t in zip(xs, tables)]
    return ctx.concatenate([part.reshape(part.shape or (1,)) for part in parts], _join_axis(op))


define(
    "CONCATENATION", (*MOVABLE, "uint32"), _infer_concatenation, _concatenation, _lower_concatenation, inputs=(1, MANY)
)


def _infer_pack(op: Operator) -> Shape:
    _check_joined(op)
    axis, shape = _join_axis(op), op.inputs[0].shape
    require(all(x.shape == shape for x in op.inputs), f"the shapes {[list(x.shape) for x in op.inputs]} differ")
    return (*shape[:axis], len(op.inputs), *shape[axis:])


def _lower_pack(op: Operator, ctx: Lowering, *xs: Value) -> Value:
    axis, shape = _join_axis(op), xs[0].shape
    return ctx.concatenate([x.reshape((*shape[:axis], 1, *shape[axis:])) for x in xs], axis)


define(
    "PACK",
    (*NUMBERS, "uint32"),
    _infer_pack,
    lambda op, *xs: np.stack(xs, _join_axis(op)),
    _lower_pack,
    inputs=(1, MANY),
)


def _infer_unpack(op: Operator) -> list[Shape]:
    shape = op.inputs[0].shape
    axis = normal_axis(op.options.get("axis", 0), len(shape))
    require(shape[axis] == len(op.outputs), f"axis {axis} of {list(shape)} cannot give {len(op.outputs)} outputs")
    return [shape[:axis] + shape[axis + 1 :]] * shape[axis]


define(
    "UNPACK",
    tuple(dtype for dtype in MOVABLE if dtype != "int64"),
    _infer_unpack,
    lambda op, x: list(np.moveaxis(x, _join_axis(op), 0)),
    lambda op, ctx, x: [x.slice(_join_axis(op), i, 1) for i in range(len(op.outputs))],
)
