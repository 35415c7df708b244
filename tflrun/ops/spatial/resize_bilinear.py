"""RESIZE_BILINEAR, and the area method that `tflrun.functional` offers for shrinking."""

import numpy as np

from tflrun.core import fixed_point
from tflrun.kernels.spatial import resize
from tflrun.kernels.spatial.resize import Samplings
from tflrun.kernels.spatial.sampling import ONE
from tflrun.ops.registry import BYTES, FLOAT, define
from tflrun.ops.spatial.parameters import check_resize, infer_resize, samplings_of


def bilinear(x: np.ndarray, axes: Samplings) -> np.ndarray:
    fixed = x.dtype.kind == "i"
    (top, bottom, fy), (left, right, fx) = (axis.fixed_blend() if fixed else axis.blend() for axis in axes)
    one, fy, fx, wide = ONE if fixed else 1, fy[:, None, None], fx[:, None], x.astype(np.int64 if fixed else np.float32)
    total = (
        wide[:, top][:, :, left] * (one - fy) * (one - fx)
        + wide[:, bottom][:, :, left] * fy * (one - fx)
        + wide[:, top][:, :, right] * (one - fy) * fx
        + wide[:, bottom][:, :, right] * fy * fx
    )
    if fixed:
        return fixed_point.shift_round(total, 20).astype(x.dtype)
    return (total + np.float32(0.5) if x.dtype == np.uint8 else total).astype(x.dtype)


def area(x: np.ndarray, axes: Samplings) -> np.ndarray:
    mean = x.astype(np.float64)
    for sampling in axes:
        first, shares = sampling.coverage()
        covered = mean[:, np.minimum(first[:, None] + np.arange(shares.shape[1]), sampling.source - 1)]
        weights = shares[:, :, None, None]
        mean = (np.where(weights > 0, covered, 0) * weights).sum(axis=2).swapaxes(1, 2)
    return mean.astype(x.dtype) if x.dtype.kind == "f" else fixed_point.saturate(np.rint(mean), x.dtype)


define(
    "RESIZE_BILINEAR",
    (*FLOAT, *BYTES, "int16"),
    infer_resize,
    lambda op, x, _: bilinear(x, samplings_of(op)),
    lambda op, ctx, x, _: resize.bilinear(x, samplings_of(op)),
    inputs=(2, 2),
    host_inputs=(1,),
    precheck=check_resize,
)
