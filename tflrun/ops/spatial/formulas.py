"""The headline operations on NumPy arrays with the channels last."""

import math
from collections.abc import Sequence

import numpy as np

from tflrun.core import fixed_point
from tflrun.errors import require
from tflrun.kernels.spatial.resize import Samplings
from tflrun.kernels.spatial.sampling import ONE
from tflrun.kernels.spatial.space_batch import Margins, batch_to_space_shape, space_to_batch_shape


def space_to_batch(x: np.ndarray, block: Sequence[int], paddings: Margins, fill: np.generic) -> np.ndarray:
    shape = space_to_batch_shape(x.shape, block, paddings)
    padded = np.full((len(x), *(n * b for n, b in zip(shape[1:], block)), shape[-1]), fill, x.dtype)
    padded[:, *(slice(before, before + n) for (before, _), n in zip(paddings, x.shape[1:]))] = x
    return np.concatenate(
        [padded[:, *(slice(p, None, b) for p, b in zip(phase, block))] for phase in np.ndindex(*block)]
    )


def batch_to_space(x: np.ndarray, block: Sequence[int], crops: Margins) -> np.ndarray:
    shape = batch_to_space_shape(x.shape, block, crops)
    full = np.empty((shape[0], *(n * b for n, b in zip(x.shape[1:], block)), shape[-1]), x.dtype)
    for phase, part in zip(np.ndindex(*block), np.split(x, math.prod(block))):
        full[:, *(slice(p, None, b) for p, b in zip(phase, block))] = part
    return full[:, *(slice(before, before + n) for (before, _), n in zip(crops, shape[1:]))]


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


def nearest(x: np.ndarray, axes: Samplings) -> np.ndarray:
    return x[:, axes[0].nearest()][:, :, axes[1].nearest()]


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
