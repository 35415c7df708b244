"""The headline operators on arrays.

A NumPy array in gives a NumPy array out, computed on the device that `TFLRUN_DEVICE` names. A `pyopencl.array.Array`
in gives one out, on its queue, without waiting and without a trip through the host.
"""

import os
from collections.abc import Sequence
from dataclasses import fields
from functools import cache, lru_cache
from typing import Any

import numpy as np

from tflrun.errors import InputError
from tflrun.functional.operations import (
    BatchToSpace,
    Configured,
    DynamicBatchToSpace,
    DynamicSpaceToBatch,
    Resize,
    SpaceToBatch,
    Spatial,
    Split,
)
from tflrun.opencl import driver
from tflrun.opencl.arrays import array_type, is_array
from tflrun.opencl.device import Device
from tflrun.opencl.driver import Queue
from tflrun.runtime.backend import choose_device

__all__ = [
    "BatchToSpace",
    "Configured",
    "DynamicBatchToSpace",
    "DynamicSpaceToBatch",
    "Resize",
    "SpaceToBatch",
    "Split",
    "batch_to_space",
    "resize",
    "space_to_batch",
    "split",
]

_Margins = Sequence[Sequence[int]] | None


def space_to_batch(
    x: Any,
    block_shape: Sequence[int],
    paddings: _Margins = None,
    *,
    pad_value: Any = 0,
    layout: str = "NHWC",
    out: Any = None,
) -> Any:
    """Pad 1 to 3 spatial axes by (before, after) and move each position within a block to a batch of its own."""
    x = _array(x)
    return _run(SpaceToBatch(x.shape, x.dtype, block_shape, paddings, pad_value=pad_value, layout=layout), x, out)


def batch_to_space(
    x: Any, block_shape: Sequence[int], crops: _Margins = None, *, layout: str = "NHWC", out: Any = None
) -> Any:
    """The inverse of `space_to_batch`, with crops in place of paddings."""
    x = _array(x)
    return _run(BatchToSpace(x.shape, x.dtype, block_shape, crops, layout=layout), x, out)


def split(x: Any, count_or_sizes: int | Sequence[int], axis: int = 0) -> list[Any]:
    """Views of `x`: a count of equal pieces, or pieces of the given sizes, of which one may be -1 for the rest.

    PyOpenCL cannot read or copy a view that is not contiguous; `Split(...).configure(queue).run(x)` gives copies.
    """
    x = _array(x)
    return Split(x.shape, x.dtype, count_or_sizes, axis).views(x)


def resize(
    x: Any,
    size: Sequence[int],
    *,
    method: str = "bilinear",
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    layout: str = "NHWC",
    out: Any = None,
) -> Any:
    """Resize to (height, width) by "bilinear" or "nearest", as LiteRT does, or by "area", as OpenCV's INTER_AREA."""
    x = _array(x)
    flags = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return _run(Resize(x.shape, x.dtype, size, method=method, layout=layout, **flags), x, out)


def _array(x: Any) -> Any:
    return x if is_array(x) else np.asarray(x)


@cache
def _queue(device: Device) -> Queue:
    return device.queue()


def _frozen(parameter: Any) -> Any:
    """A valid parameter as a key of the cache. Floats go by their bits, which tells NaNs and zeros apart."""
    if isinstance(parameter, np.ndarray | Sequence) and not isinstance(parameter, str | bytes):
        return tuple(map(_frozen, parameter)) if np.iterable(parameter) else _frozen(parameter[()])
    return np.asarray(parameter).tobytes() if isinstance(parameter, float | complex | np.inexact) else parameter


def _configured(operation: Spatial, queue: Queue) -> Configured:
    parameters = (_frozen(getattr(operation, item.name)) for item in fields(operation))
    slot = _slot(type(operation).__name__, queue, os.environ.get("TFLRUN_KERNELS"), *parameters)
    if not slot:
        slot.append(operation.configure(queue))
    return slot[0]


@lru_cache(maxsize=64)
def _slot(*key: object) -> list[Configured]:
    return []


def _run(operation: Spatial, x: Any, out: Any) -> Any:
    shape = operation.output_shape
    if is_array(x):
        if x.queue is None:
            raise InputError("the array has no queue: give it one with `with_queue`")
        return _configured(operation, x.queue).run(x, out=out)
    if out is None:
        out = np.empty(shape, x.dtype)
    elif not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (shape, x.dtype) or not out.flags.writeable:
        raise InputError(f"out must be a writable NumPy array of {x.dtype}{list(shape)}")
    device = choose_device(None)
    if device is None or not (x.size and out.size):
        out[...] = operation.reference(x) if out.size else out
        return out
    queue = _queue(device)
    with driver.driver_errors("moving an array"):
        result = _configured(operation, queue).run(
            array_type()(queue, x.shape, x.dtype, data=device.upload(np.ascontiguousarray(x).view(np.uint8)))
        )
        host = out if out.flags.c_contiguous else np.empty(shape, x.dtype)
        driver.copy(queue, host.view(np.uint8), result.base_data)
    if host is not out:
        out[...] = host
    return out
