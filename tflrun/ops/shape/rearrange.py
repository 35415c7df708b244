"""Operators that reorder, repeat or make up elements by a fixed pattern."""

import math
from typing import Any

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Position, Value, apply, constant
from tflrun.kernels.index.gather import windows
from tflrun.kernels.window.pad import pad
from tflrun.ops.registry import BYTES, FLOAT, INDICES, MOVABLE, NUMBERS, Lowering, define, normal_axis, same_types
from tflrun.ops.shape.movement import ANY_TYPE, assuming, lengths, padded_shape, paddings_of, vector


def _order(op: Operator) -> list[int]:
    rank = op.inputs[0].rank
    order = [normal_axis(axis, rank) for axis in vector(op, 1, "permutation", rank)]
    require(len(set(order)) == rank, f"the permutation {order} repeats an axis")
    return order


define(
    "TRANSPOSE",
    ANY_TYPE,
    lambda op: tuple(op.inputs[0].shape[axis] for axis in _order(op)),
    lambda op, x, _: x.transpose(_order(op)),
    lambda op, ctx, x, _: x.transpose(_order(op)),
    inputs=(2, 2),
    host_inputs=(1,),
)


def _slice_ranges(op: Operator) -> list[range]:
    shape = op.inputs[0].shape
    begin, size = lengths(op, 1, "begin", len(shape)), vector(op, 2, "size", len(shape))
    ranges = [range(start, n if count == -1 else start + count) for start, count, n in zip(begin, size, shape)]
    fits = all(r.start <= r.stop <= n for r, n in zip(ranges, shape))
    require(fits, f"begin {list(begin)} and size {size} do not fit the input {list(shape)}")
    return ranges


def _deciding_slice(op: Operator) -> tuple[int, ...]:
    """`begin` can stay on the device unless a size of -1 makes the shape depend on it."""
    size = op.inputs[2].data
    return (1, 2) if size is not None and (size.shape != op.inputs[1].shape or (size == -1).any()) else (2,)


def _lower_slice(op: Operator, ctx: Lowering, x: Value, begin: Value, _: Value) -> Value:
    if op.inputs[1].is_constant or not x.shape:
        return x.select(_slice_ranges(assuming(op)))
    slack = constant(np.subtract(x.shape, op.output.shape), np.int32)
    flag = ctx.error_flag("its begin and size do not fit the input")
    begin = ctx.store(apply("x0 < 0 || x0 > x1 ? fail(flag) : x0", np.int32, begin, slack, flag=flag))
    return windows(x, op.output.shape, 1, {axis: begin.slice(0, axis, 1) for axis in range(begin.size)})


define(
    "SLICE",
    ANY_TYPE,
    lambda op: tuple(map(len, _slice_ranges(assuming(op)))),
    lambda op, x, *rest: x[np.ix_(*_slice_ranges(assuming(op, *rest)))],
    _lower_slice,
    inputs=(3, 3),
    host_inputs=_deciding_slice,
)


def _reversed_ranges(op: Operator) -> list[range]:
    shape = op.inputs[0].shape
    axes = {normal_axis(axis, len(shape)) for axis in vector(op, 1, "axes")}
    return [range(n)[:: -1 if axis in axes else 1] for axis, n in enumerate(shape)]


define(
    "REVERSE_V2",
    MOVABLE,
    lambda op: tuple(map(len, _reversed_ranges(op))),
    lambda op, x, _: x[np.ix_(*_reversed_ranges(op))],
    lambda op, ctx, x, _: x.select(_reversed_ranges(op)),
    inputs=(2, 2),
    host_inputs=(1,),
)


def _blocks(op: Operator) -> tuple[Shape, Shape]:
    """The input as six axes of which the third and fourth change places, and the result's shape."""
    shape, block = op.inputs[0].shape, op.options.get("block_size", 0)
    problem = f"the block size {block} does not fit the input {list(shape)}"
    require(len(shape) == 4 and block >= 1, problem)
    n, h, w, c = shape
    if op.name == "DEPTH_TO_SPACE":
        require(c % block**2 == 0, problem)
        return (n, h, w, block, block, c // block**2), (n, h * block, w * block, c // block**2)
    require(h % block == w % block == 0, problem)
    return (n, h // block, block, w // block, block, c), (n, h // block, w // block, c * block**2)


def _shuffled(op: Operator, x: Any) -> Any:
    return x.reshape(_blocks(op)[0]).transpose((0, 1, 3, 2, 4, 5))


for _name in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH"):
    define(_name, FLOAT + BYTES + INDICES, lambda op: _blocks(op)[1], _shuffled, lambda op, ctx, x: _shuffled(op, x))


def _multiples(op: Operator) -> Shape:
    return lengths(op, 1, "multiples", op.inputs[0].rank)


def _lower_tile(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    spaced = x.reshape([length for n in x.shape for length in (1, n)])
    return spaced.broadcast([length for pair in zip(_multiples(op), x.shape) for length in pair])


define(
    "TILE",
    ANY_TYPE,
    lambda op: tuple(n * times for n, times in zip(op.inputs[0].shape, _multiples(op))),
    lambda op, x, _: np.tile(x, _multiples(op)),
    _lower_tile,
    inputs=(2, 2),
    host_inputs=(1,),
)


def _infer_broadcast(op: Operator) -> Shape:
    old, new = op.inputs[0].shape, lengths(op, 1, "shape")
    fits = len(old) <= len(new) and all(a in (1, b) for a, b in zip(old[::-1], new[::-1]))
    require(fits, f"the input {list(old)} does not broadcast to {list(new)}")
    return new


def _infer_fill(op: Operator) -> Shape:
    require(op.inputs[1].rank == 0, f"the value must be a scalar, not {op.inputs[1].describe()}")
    return lengths(op, 0, "shape")


for _name, _infer, _main in (("BROADCAST_TO", _infer_broadcast, 0), ("FILL", _infer_fill, 1)):
    define(
        _name,
        ANY_TYPE,
        _infer,
        lambda op, *xs, main=_main: np.broadcast_to(xs[main], op.output.shape),
        lambda op, ctx, *xs, main=_main: xs[main].broadcast(op.output.shape),
        inputs=(2, 2),
        main=_main,
        host_inputs=(1 - _main,),
    )


def _skips_edge(op: Operator) -> int:
    """1 for REFLECT, whose mirror is the outermost element, and 0 for SYMMETRIC, which repeats it."""
    return int(op.options.get("mode", 0) == 0)


def _infer_mirror_pad(op: Operator) -> Shape:
    shape, paddings = op.inputs[0].shape, paddings_of(op)
    fits = all(max(pair) <= max(n - _skips_edge(op), 0) for n, pair in zip(shape, paddings))
    require(fits, f"the paddings {paddings} are too large to mirror the input {list(shape)}")
    return padded_shape(op)


def _lower_mirror_pad(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    skip = _skips_edge(op)
    for axis, (before, after) in enumerate(paddings_of(op)):
        if before or after:
            n, whole = x.shape[axis], list(map(range, x.shape))
            parts = range(skip, skip + before)[::-1], range(n), range(n - skip - after, n - skip)[::-1]
            x = ctx.concatenate([x.select([*whole[:axis], part, *whole[axis + 1 :]]) for part in parts], axis)
    return x


define(
    "MIRROR_PAD",
    ANY_TYPE,
    _infer_mirror_pad,
    lambda op, x, _: np.pad(x, paddings_of(op), "reflect" if _skips_edge(op) else "symmetric") if x.ndim else x,
    _lower_mirror_pad,
    inputs=(2, 2),
    host_inputs=(1,),
)


def _infer_range(op: Operator) -> Shape:
    same_types(op.inputs)
    require(all(x.rank == 0 for x in op.inputs), "start, limit and delta must be scalars")
    start, limit, delta = (x.value[()] for x in op.inputs)
    valid = np.isfinite([start, limit, delta]).all() and (
        (start >= limit and delta < 0) or (start <= limit and delta > 0)
    )
    require(valid, f"a delta of {delta} does not lead from {start} to {limit}")
    return (math.ceil((limit - start) / delta) if op.output.dtype.kind == "f" else len(range(start, limit, delta)),)


def _range(op: Operator, start: np.ndarray, _: np.ndarray, delta: np.ndarray) -> np.ndarray:
    """By repeated addition, with its roundings."""
    return np.cumsum(np.append(start, np.full(op.output.size - 1, delta)), dtype=op.output.dtype)


define("RANGE", FLOAT + INDICES, _infer_range, _range, None, inputs=(3, 3), host_inputs=(0, 1, 2))
define(
    "ZEROS_LIKE",
    FLOAT + INDICES,
    lambda op: op.inputs[0].shape,
    lambda op, _: np.zeros(op.output.shape, op.output.dtype),
    None,
    shape_only=True,
)
define(
    "RANK",
    ANY_TYPE,
    lambda op: (),
    lambda op, _: op.inputs[0].rank,
    None,
    result_type=lambda op: np.dtype(np.int32),
    shape_only=True,
)


def _infer_diagonal(op: Operator) -> Shape:
    x = op.inputs[0]
    if op.name == "MATRIX_DIAG":
        require(x.rank, "the diagonal must not be a scalar")
        return (*x.shape, x.shape[-1])
    same_types(op.inputs)
    fits = x.rank >= 2 and op.inputs[1].size == math.prod(x.shape[:-2]) * min(x.shape[-2:])
    require(fits, f"{op.inputs[1].describe()} is no diagonal for {x.describe()}")
    return x.shape


def _with_diagonal(op: Operator, *xs: np.ndarray) -> np.ndarray:
    result = xs[0].copy() if len(xs) == 2 else np.zeros(op.output.shape, op.output.dtype)
    along = np.arange(min(result.shape[-2:]))
    result[..., along, along] = xs[-1].reshape(*result.shape[:-2], -1)
    return result


def _lower_diagonal(op: Operator, ctx: Lowering, *xs: Value) -> Value:
    *batch, rows, columns = shape = op.output.shape
    rest = xs[0] if len(xs) == 2 else constant(0, op.output.dtype)
    diagonal = xs[-1].reshape((*batch, rows, 1) if rows <= columns else (*batch, 1, columns))
    row, column = (Position.along(shape[-2:], axis) for axis in (0, 1))
    return apply("x0 == x1 ? x2 : x3", rest.dtype, row, column, diagonal, rest)


for _name, _count in (("MATRIX_DIAG", 1), ("MATRIX_SET_DIAG", 2)):
    define(_name, (*NUMBERS, "uint32"), _infer_diagonal, _with_diagonal, _lower_diagonal, inputs=(_count, _count))

_MISFIT = "the shapes do not broadcast"


def _infer_broadcast_args(op: Operator) -> Shape:
    same_types(op.inputs)
    require(all(x.rank == 1 for x in op.inputs), "the shapes must be lists")
    return (max(x.size for x in op.inputs),)


def _broadcast_args(op: Operator, *shapes: np.ndarray) -> np.ndarray:
    a, b = (np.pad(x, (op.output.size - x.size, 0), constant_values=1) for x in shapes)
    require(((a == b) | (a == 1) | (b == 1)).all(), _MISFIT)
    return np.where(a == 1, b, a)


def _lower_broadcast_args(op: Operator, ctx: Lowering, *shapes: Value) -> Value:
    a, b = (pad(x, [(op.output.size - x.size, 0)], 1) for x in shapes)
    return apply("x0 == 1 ? x1 : x1 == 1 || x1 == x0 ? x0 : fail(flag)", a.dtype, a, b, flag=ctx.error_flag(_MISFIT))


define("BROADCAST_ARGS", INDICES, _infer_broadcast_args, _broadcast_args, _lower_broadcast_args, inputs=(2, 2))
