"""The five headline operators: space to batch, batch to space, split and the two resizes."""

from itertools import accumulate
from typing import Any

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value
from tflrun.kernels.spatial import resize, space_batch
from tflrun.ops import quantized as q
from tflrun.ops.registry import BYTES, FLOAT, MOVABLE, NUMBERS, Lowering, define, integers, normal_axis, single
from tflrun.ops.shape.movement import ANY_TYPE
from tflrun.ops.spatial import formulas


def block_and_margins(op: Operator) -> tuple[Any, Any]:
    require(op.inputs[0].rank in (3, 4), f"the input {list(op.inputs[0].shape)} must have 3 or 4 axes")
    return integers(op.inputs[1], "block shape"), integers(op.inputs[2], "paddings or crops")


def _check_constants(op: Operator, name: str) -> None:
    block, margins = (
        list[Any]() if not x.is_constant else integers(x, f"block shape and {name}") for x in op.inputs[1:]
    )
    space_batch.check_ranges(block, margins, name)


def _check_space_to_batch(op: Operator) -> None:
    x, y = op.inputs[0], op.output
    if q.is_byte(y) and y.quantization:
        q.check_scales(y)
    require(
        x.dtype.name not in (*BYTES, "int16") or q.same_quantization(x, y),
        f"the quantisation changes from scale {x.scale:g}, zero point {x.zero_point} to {y.scale:g}, {y.zero_point}",
    )
    _check_constants(op, "paddings")


def _fill(op: Operator) -> np.generic:
    return op.output.dtype.type(op.output.zero_point if q.is_byte(op.output) else 0)


def _space_to_batch(op: Operator, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
    block, paddings = block_and_margins(op)
    return formulas.space_to_batch(x, block, paddings, _fill(op))


define(
    "SPACE_TO_BATCH_ND",
    ANY_TYPE,
    lambda op: space_batch.space_to_batch_shape(op.inputs[0].shape, *block_and_margins(op)),
    _space_to_batch,
    lambda op, ctx, x, *_: space_batch.space_to_batch(x, *block_and_margins(op), _fill(op)),
    inputs=(3, 3),
    host_inputs=(1, 2),
    precheck=_check_space_to_batch,
)
define(
    "BATCH_TO_SPACE_ND",
    ANY_TYPE,
    lambda op: space_batch.batch_to_space_shape(op.inputs[0].shape, *block_and_margins(op)),
    lambda op, x, *_: formulas.batch_to_space(x, *block_and_margins(op)),
    lambda op, ctx, x, *_: space_batch.batch_to_space(x, *block_and_margins(op)),
    inputs=(3, 3),
    host_inputs=(1, 2),
    precheck=lambda op: _check_constants(op, "crops"),
)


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
    return index, formulas.split_sizes(x.shape[index], wanted)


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


def _flags(op: Operator) -> tuple[bool, bool]:
    return op.options.get("align_corners", False), op.options.get("half_pixel_centers", False)


def samplings_of(op: Operator) -> resize.Samplings:
    return resize.samplings(
        op.inputs[0].shape, integers(op.inputs[1], "size"), *_flags(op), op.name == "RESIZE_BILINEAR"
    )


def _check_resize(op: Operator) -> None:
    if op.name == "RESIZE_BILINEAR":
        resize.check_bilinear_flags(*_flags(op))
    if op.inputs[1].is_constant:
        resize.checked_size(integers(op.inputs[1], "size"))


def _infer_resize(op: Operator) -> Shape:
    return resize.resized_shape(op.inputs[0].shape, samplings_of(op))


define(
    "RESIZE_BILINEAR",
    (*FLOAT, *BYTES, "int16"),
    _infer_resize,
    lambda op, x, _: formulas.bilinear(x, samplings_of(op)),
    lambda op, ctx, x, _: resize.bilinear(x, samplings_of(op)),
    inputs=(2, 2),
    host_inputs=(1,),
    precheck=_check_resize,
)
define(
    "RESIZE_NEAREST_NEIGHBOR",
    (*(dtype for dtype in MOVABLE if dtype != "int64"), "uint16", "uint32"),
    _infer_resize,
    lambda op, x, _: formulas.nearest(x, samplings_of(op)),
    lambda op, ctx, x, _: resize.nearest(x, samplings_of(op)),
    inputs=(2, 2),
    precheck=_check_resize,
    host_inputs=(1,),
)
