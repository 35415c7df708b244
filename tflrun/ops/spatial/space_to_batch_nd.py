"""SPACE_TO_BATCH_ND: pad the spatial axes, then move each phase of a block into the batch."""

from collections.abc import Sequence

import numpy as np

from tflrun.core.ir import Operator
from tflrun.errors import require
from tflrun.kernels.spatial import space_batch
from tflrun.kernels.spatial.space_batch import Margins, space_to_batch_shape
from tflrun.ops import quantized as q
from tflrun.ops.registry import BYTES, define
from tflrun.ops.shape.movement import ANY_TYPE
from tflrun.ops.spatial.parameters import block_and_margins, check_block


def space_to_batch(x: np.ndarray, block: Sequence[int], paddings: Margins, fill: np.generic) -> np.ndarray:
    shape = space_to_batch_shape(x.shape, block, paddings)
    padded = np.full((len(x), *(n * b for n, b in zip(shape[1:], block)), shape[-1]), fill, x.dtype)
    padded[:, *(slice(before, before + n) for (before, _), n in zip(paddings, x.shape[1:]))] = x
    return np.concatenate(
        [padded[:, *(slice(p, None, b) for p, b in zip(phase, block))] for phase in np.ndindex(*block)]
    )


def _check_space_to_batch(op: Operator) -> None:
    x, y = op.inputs[0], op.output
    if q.is_byte(y) and y.quantization:
        q.check_scales(y)
    require(
        x.dtype.name not in (*BYTES, "int16") or q.same_quantization(x, y),
        f"the quantisation changes from scale {x.scale:g}, zero point {x.zero_point} to {y.scale:g}, {y.zero_point}",
    )
    check_block(op, "paddings")


def _fill(op: Operator) -> np.generic:
    return op.output.dtype.type(op.output.zero_point if q.is_byte(op.output) else 0)


def _space_to_batch(op: Operator, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
    block, paddings = block_and_margins(op)
    return space_to_batch(x, block, paddings, _fill(op))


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
