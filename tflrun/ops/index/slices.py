"""Reading and replacing windows of a tensor, at places that may come from data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import MAX_ELEMENTS, Displaced, Value, apply, constant
from tflrun.kernels.index.gather import placed, windows
from tflrun.kernels.strides import row_major
from tflrun.ops.index.gather import check_indices
from tflrun.ops.registry import Lowering, define, same_types
from tflrun.ops.shape.movement import ANY_TYPE, check_scalar, vector

ONE_ROW = "one row"  # an option that no file can give: the update is a whole row, whose start is checked, not clamped
_NO_ROW = "its list has no such row"


def _clamped(start: Value, slack: int) -> Value:
    return apply(f"CLAMP(x0, 0, {slack})", np.int32, start)


def _infer_update(op: Operator) -> Shape:
    x, update, starts = op.inputs
    same_types([x, update])
    check_indices(op, 2)
    fits = starts.shape == (x.rank,) == (update.rank,) and all(a <= b for a, b in zip(update.shape, x.shape))
    fits = fits and (ONE_ROW not in op.options or update.shape == (1, *x.shape[1:]))
    require(fits, f"the update {list(update.shape)} and its start {starts.describe()} do not fit {list(x.shape)}")
    return x.shape


def _update(op: Operator, x: np.ndarray, update: np.ndarray, starts: np.ndarray) -> np.ndarray:
    require(ONE_ROW not in op.options or 0 <= starts[0] < len(x), _NO_ROW)
    result, starts = x.copy(), np.clip(starts, 0, np.subtract(x.shape, update.shape))
    result[tuple(slice(start, start + n) for start, n in zip(starts, update.shape))] = update
    return result


def _lower_update(op: Operator, ctx: Lowering, x: Value, update: Value, starts: Value) -> Value:
    slacks = enumerate(a - b for a, b in zip(x.shape, update.shape))
    dynamic = {axis: _clamped(starts.slice(0, axis, 1), slack) for axis, slack in slacks if slack}
    if ONE_ROW in op.options:
        checked = f"x0 < 0 || x0 >= {x.shape[0]} ? fail(flag) : x0"
        dynamic = {0: ctx.store(apply(checked, np.int32, starts.slice(0, 0, 1), flag=ctx.error_flag(_NO_ROW)))}
    result = placed(x, update, dynamic, [1] * starts.size)
    if not dynamic or not update.size:
        return result
    strides = [row_major(x.shape)[axis] for axis in dynamic]
    offset = apply(" + ".join(f"x{i} * {stride}" for i, stride in enumerate(strides)), np.int32, *dynamic.values())
    inputs = (update, offset.reshape(()).broadcast(update.shape))
    return ctx.update(result, x, Displaced(update.shape, x.dtype, inputs, alignment=math.gcd(*strides)))


define("DYNAMIC_UPDATE_SLICE", ANY_TYPE, _infer_update, _update, _lower_update, inputs=(3, 3))


class Spread(NamedTuple):
    """A tensor of `shape` in which element i of each axis of another lies at start + i * step, if that is inside."""

    shape: Shape
    starts: Sequence[int]
    steps: Sequence[int]

    @classmethod
    def of(cls, shape: Shape, steps: Sequence[int], before: Sequence[int], after: Sequence[int]) -> "Spread":
        described = f"the steps {list(steps)} and the paddings {list(before)} and {list(after)}"
        require(len(shape) == len(steps) == len(before) == len(after), f"{described} do not fit {list(shape)}")
        extents = [max((n - 1) * step + 1, 0) for n, step in zip(shape, steps)]
        within = all(abs(n) <= MAX_ELEMENTS for n in (*extents, *steps, *before, *after))
        require(within and min(steps, default=1) >= 1, f"{described} are out of range")
        return cls(tuple(max(sum(parts), 0) for parts in zip(before, extents, after)), before, steps)

    def array(self, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
        places = [start + step * np.arange(n) for n, start, step in zip(x.shape, self.starts, self.steps)]
        inside = [(place >= 0) & (place < n) for place, n in zip(places, self.shape)]
        result = np.full(self.shape, fill.reshape(()))
        result[np.ix_(*(place[mask] for place, mask in zip(places, inside)))] = x[np.ix_(*inside)]
        return result

    def value(self, x: Value, fill: Value) -> Value:
        dynamic = {
            axis: constant(start, np.int32)
            for axis, (old, new, start, step) in enumerate(zip(x.shape, *self))
            if (old, 0, 1) != (new, start, step)
        }
        return placed(fill.reshape(()).broadcast(self.shape), x, dynamic, self.steps)


def _spread(op: Operator) -> Spread:
    x = op.inputs[0]
    check_scalar(op.inputs[-1], x, "padding value")
    if op.name == "DILATE":
        return Spread.of(x.shape, vector(op, 1, "dilations", x.rank), [0] * x.rank, [0] * x.rank)
    gaps, *edges = (op.options.get(key, ()) for key in ("interior_padding", "edge_padding_low", "edge_padding_high"))
    spread = Spread.of(x.shape, [gap + 1 for gap in gaps], *edges)
    return spread._replace(shape=(0,) * x.rank) if 0 in spread.shape else spread


for _name, _count in (("DILATE", 3), ("STABLEHLO_PAD", 2)):
    define(
        _name,
        ANY_TYPE,
        lambda op: _spread(op).shape,
        lambda op, x, *rest: _spread(op).array(x, rest[-1]),
        lambda op, ctx, x, *rest: _spread(op).value(x, rest[-1]),
        inputs=(_count, _count),
        host_inputs=tuple(range(1, _count - 1)),
    )


class Numbering(NamedTuple):
    """How StableHLO relates a tensor, indices into it, and a second tensor that holds a window for each index."""

    batch: Shape  # of the indices, without the axis along each one
    along: int  # the axis along each index
    indexed: Shape  # the tensor's axis for each entry of an index
    window_axes: Shape  # those of its axes that a window has
    inner: Shape  # the axes of the second tensor that run within a window
    outer: Shape  # and those that go with `batch`

    @classmethod
    def of(cls, op: Operator, inner_key: str, dropped_key: str, indexed_key: str) -> "Numbering":
        x, indices = op.inputs[:2]
        check_indices(op, 1)
        inner, dropped, indexed = (op.options.get(key, ()) for key in (inner_key, dropped_key, indexed_key))
        along = op.options.get("index_vector_dim", 0)
        batch = tuple(n for axis, n in enumerate(indices.shape) if axis != along)
        window_axes = tuple(axis for axis in range(x.rank) if axis not in dropped)
        outer = tuple(axis for axis in range(len(batch) + len(inner)) if axis not in inner)
        fits = 0 <= along <= indices.rank and (*indices.shape, 1)[along] == len(indexed)
        fits = fits and len(outer) == len(batch) and len(window_axes) == len(inner) == x.rank - len(dropped)
        require(
            fits and list(inner) == sorted(inner) and len({*indexed} & {*range(x.rank)}) == len(indexed),
            f"its dimension numbers do not fit the input {list(x.shape)} and the indices {list(indices.shape)}",
        )
        return cls(batch, along, indexed, window_axes, inner, outer)

    @property
    def order(self) -> list[int]:
        """Where each axis of the second tensor is in `stacked`."""
        return np.argsort(self.outer + self.inner).tolist()

    def stacked(self, sizes: Shape) -> Shape:
        return self.batch + tuple(sizes[axis] for axis in self.window_axes)

    def arrays(self, indices: np.ndarray) -> dict[int, np.ndarray]:
        """For each indexed axis, where the windows start."""
        return dict(zip(self.indexed, np.moveaxis(indices[..., None], self.along, 0)))

    def values(self, indices: Value) -> dict[int, Value]:
        return {axis: indices.slice(self.along, entry, 1) for entry, axis in enumerate(self.indexed)}


def _gather_numbering(op: Operator) -> tuple[Numbering, Shape]:
    return Numbering.of(op, "offset_dims", "collapsed_slice_dims", "start_index_map"), op.options.get("slice_sizes", ())


def _infer_gather(op: Operator) -> Shape:
    (numbering, sizes), shape = _gather_numbering(op), op.inputs[0].shape
    fits = len(sizes) == len(shape) and all(0 <= size <= n for size, n in zip(sizes, shape))
    require(
        fits and all(size == 1 for axis, size in enumerate(sizes) if axis not in numbering.window_axes),
        f"the slice sizes {list(sizes)} do not fit the input {list(shape)}",
    )
    stacked = numbering.stacked(sizes)
    return tuple(stacked[axis] for axis in numbering.order)


def _gather(op: Operator, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    numbering, sizes = _gather_numbering(op)
    starts = np.zeros((x.ndim, math.prod(numbering.batch)), np.int64)
    for axis, start in numbering.arrays(indices).items():
        starts[axis] = start.astype(np.int64).ravel().clip(0, x.shape[axis] - sizes[axis])
    found = np.lib.stride_tricks.sliding_window_view(x[None], (1, *sizes))[(np.zeros(starts.shape[1], int), *starts)]
    return found.reshape(numbering.stacked(sizes)).transpose(numbering.order)


def _lower_gather(op: Operator, ctx: Lowering, x: Value, indices: Value) -> Value:
    numbering, sizes = _gather_numbering(op)
    starts = {axis: _clamped(start, x.shape[axis] - sizes[axis]) for axis, start in numbering.values(indices).items()}
    found = windows(x, sizes, math.prod(numbering.batch), starts)
    return found.reshape(numbering.stacked(sizes)).transpose(numbering.order)


define("STABLEHLO_GATHER", ANY_TYPE, _infer_gather, _gather, _lower_gather, inputs=(2, 2))
