"""The parameters that the two block operators share, and those of the two resizes."""

from typing import Any

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.spatial import resize, space_batch
from tflrun.ops.registry import integers


def block_and_margins(op: Operator) -> tuple[Any, Any]:
    require(op.inputs[0].rank in (3, 4), f"the input {list(op.inputs[0].shape)} must have 3 or 4 axes")
    return integers(op.inputs[1], "block shape"), integers(op.inputs[2], "paddings or crops")


def check_block(op: Operator, name: str) -> None:
    block, margins = (
        list[Any]() if not x.is_constant else integers(x, f"block shape and {name}") for x in op.inputs[1:]
    )
    space_batch.check_ranges(block, margins, name)


def _flags(op: Operator) -> tuple[bool, bool]:
    return op.options.get("align_corners", False), op.options.get("half_pixel_centers", False)


def samplings_of(op: Operator) -> resize.Samplings:
    return resize.samplings(
        op.inputs[0].shape, integers(op.inputs[1], "size"), *_flags(op), op.name == "RESIZE_BILINEAR"
    )


def check_resize(op: Operator) -> None:
    if op.name == "RESIZE_BILINEAR":
        resize.check_bilinear_flags(*_flags(op))
    if op.inputs[1].is_constant:
        resize.checked_size(integers(op.inputs[1], "size"))


def infer_resize(op: Operator) -> Shape:
    return resize.resized_shape(op.inputs[0].shape, samplings_of(op))
