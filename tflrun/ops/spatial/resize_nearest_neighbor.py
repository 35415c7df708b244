"""RESIZE_NEAREST_NEIGHBOR."""

import numpy as np

from tflrun.kernels.spatial import resize
from tflrun.kernels.spatial.resize import Samplings
from tflrun.ops.registry import MOVABLE, define
from tflrun.ops.spatial.parameters import check_resize, infer_resize, samplings_of


def nearest(x: np.ndarray, axes: Samplings) -> np.ndarray:
    return x[:, axes[0].nearest()][:, :, axes[1].nearest()]


define(
    "RESIZE_NEAREST_NEIGHBOR",
    (*(dtype for dtype in MOVABLE if dtype != "int64"), "uint16", "uint32"),
    infer_resize,
    lambda op, x, _: nearest(x, samplings_of(op)),
    lambda op, ctx, x, _: resize.nearest(x, samplings_of(op)),
    inputs=(2, 2),
    precheck=check_resize,
    host_inputs=(1,),
)
