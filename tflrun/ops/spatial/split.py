"""SPLIT and SPLIT_V. Each output is a view, so they launch nothing."""

from itertools import accumulate
from typing import Any

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value
from tflrun.ops.registry import NUMBERS, Lowering, define, integers, normal_axis, single


def split_sizes(length: int, count_or_sizes: int | list[int]) -> list[int]:
    """The lengths of the pieces of an axis. One of the given sizes may be -1, for what the others leave."""
    if isinstance(count_or_sizes, int):
        count = count_or_sizes
        require(
            count >= 1 and length % count == 0, f"an axis of length {length} cannot be split into {count} equal parts"
        )
        return [length // count] * count
    rest = length - sum(size for size in count_or_sizes if size != -1)
    sizes = [rest if size == -1 else size for size in count_or_sizes]
    valid = sizes and count_or_sizes.count(-1) <= 1 and min(sizes) >= 0 and sum(sizes) == length
    require(valid, f"an axis of length {length} cannot be split into the sizes {count_or_sizes}")
    return sizes


def _pieces(op: Operator) -> tuple[int, list[int]]:
    """The axis of a SPLIT or SPLIT_V, and the length of each output along it."""
    x, axis = (op.inputs[1], op.inputs[0]) if op.name == "SPLIT" else (op.inputs[0], op.inputs[2])
    count = len(op.outputs)
    require(
        op.options.get("num_splits", count) == count,
        f"num_splits is {op.options.get('num_splits')} for {count} outputs",
    )
    wanted = count if op.name == "SPLIT" else integers(op.inputs[1], "sizes")
    require(op.name == "SPLIT" or op.inputs[1].shape == (count,), f"the sizes {wanted} do not fit {count} outputs")
    index = normal_axis(single(axis, "axis"), x.rank)
    return index, split_sizes(x.shape[index], wanted)


def _define_split(name: str, main: int, **details: Any) -> None:
    def infer(op: Operator) -> list[Shape]:
        (axis, sizes), shape = _pieces(op), op.inputs[main].shape
        return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]

    def reference(op: Operator, *xs: np.ndarray) -> list[np.ndarray]:
        axis, sizes = _pieces(op)
        return np.split(xs[main], list(accumulate(sizes[:-1])), axis)

    def lower(op: Operator, ctx: Lowering, *xs: Value) -> list[Value]:
        axis, sizes = _pieces(op)
        return [xs[main].slice(axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]

    define(name, NUMBERS, infer, reference, lower, main=main, **details)


_define_split("SPLIT", 1, inputs=(2, 2), host_inputs=(0,))
_define_split("SPLIT_V", 0, inputs=(3, 3), host_inputs=(1, 2))
