"""BATCH_TO_SPACE_ND: interleave parts of the batch into blocks of the spatial axes, then crop."""

import math
from collections.abc import Sequence

import numpy as np

from tflrun.kernels.spatial import space_batch
from tflrun.kernels.spatial.space_batch import Margins, batch_to_space_shape
from tflrun.ops.registry import define
from tflrun.ops.shape.movement import ANY_TYPE
from tflrun.ops.spatial.parameters import block_and_margins, check_block


def batch_to_space(x: np.ndarray, block: Sequence[int], crops: Margins) -> np.ndarray:
    shape = batch_to_space_shape(x.shape, block, crops)
    full = np.empty((shape[0], *(n * b for n, b in zip(x.shape[1:], block)), shape[-1]), x.dtype)
    for phase, part in zip(np.ndindex(*block), np.split(x, math.prod(block))):
        full[:, *(slice(p, None, b) for p, b in zip(phase, block))] = part
    return full[:, *(slice(before, before + n) for (before, _), n in zip(crops, shape[1:]))]


define(
    "BATCH_TO_SPACE_ND",
    ANY_TYPE,
    lambda op: space_batch.batch_to_space_shape(op.inputs[0].shape, *block_and_margins(op)),
    lambda op, x, *_: batch_to_space(x, *block_and_margins(op)),
    lambda op, ctx, x, *_: space_batch.batch_to_space(x, *block_and_margins(op)),
    inputs=(3, 3),
    host_inputs=(1, 2),
    precheck=lambda op: check_block(op, "crops"),
)
