"""The headline operators on arrays.

A NumPy array in gives a NumPy array out, computed on the device that `TFLRUN_DEVICE` names. A `pyopencl.array.Array`
in gives one out, on its queue, without waiting and without a trip through the host.
"""

import os
import pickle
from collections.abc import Sequence
from functools import lru_cache, partial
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
from tflrun.opencl import cuda, driver
from tflrun.opencl.array_kernel import ArrayKernel
from tflrun.opencl.arrays import array_type, description, is_array, is_cuda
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
_NAMES: dict[type[Spatial], tuple[str, ...]] = {
    SpaceToBatch: ("block_shape", "paddings", "pad_value", "layout"),
    BatchToSpace: ("block_shape", "crops", "layout"),
    Resize: ("size", "method", "align_corners", "half_pixel_centers", "layout"),
}
# `os.environ.get` raises and catches two exceptions for a variable that is not set, which is a fifth of a call.
_kernels_variable = partial(os.environ._data.get, os.environ.encodekey("TFLRUN_KERNELS"))  # type: ignore[attr-defined]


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
    return _run(SpaceToBatch, x, out, (block_shape, paddings, pad_value, layout))


def batch_to_space(
    x: Any, block_shape: Sequence[int], crops: _Margins = None, *, layout: str = "NHWC", out: Any = None
) -> Any:
    """The inverse of `space_to_batch`, with crops in place of paddings."""
    return _run(BatchToSpace, x, out, (block_shape, crops, layout))


def split(x: Any, count_or_sizes: int | Sequence[int], axis: int = 0) -> list[Any]:
    """Views of `x`: a count of equal pieces, or pieces of the given sizes, of which one may be -1 for the rest.

    PyOpenCL cannot read or copy a view that is not contiguous; `Split(...).configure(queue).run(x)` gives copies.
    """
    x = x if is_array(x) else np.asarray(x)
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
    return _run(Resize, x, out, (size, method, align_corners, half_pixel_centers, layout))


@lru_cache(maxsize=64)
def _slot(*key: object) -> list[tuple[Configured, list[tuple[int, ArrayKernel]]]]:
    return []


def _operation(kind: type[Spatial], x: Any, parameters: tuple[Any, ...]) -> Spatial:
    return kind(x.shape, x.dtype, **dict(zip(_NAMES[kind], parameters)))


def _run(kind: type[Spatial], x: Any, out: Any, parameters: tuple[Any, ...]) -> Any:
    """A call is validated once. Its parameters go by their pickle, which tells 2 from 2.0 and 0.0 from -0.0."""
    if not is_array(x):
        return (_through_bridge if is_cuda(x) else _through_host)(kind, x, out, parameters)
    driver.refuse_after_fork()
    try:
        arrays = description(x), out is None or description(out)
        slot = _slot(kind, pickle.dumps(parameters), arrays, x.queue, _kernels_variable())  # type: ignore[arg-type]
    except (pickle.PicklingError, TypeError, AttributeError):
        slot = []
    if not slot:
        if x.queue is None:
            raise InputError("the array has no queue: give it one with `with_queue`")
        configured = _operation(kind, x, parameters).configure(x.queue)
        out = configured._allocators[0]() if out is None else out
        slot.append((configured, configured._validate([x], [out])))
    configured, kernels = slot[0]
    if out is None:
        out = configured._allocators[0]()
    for _, kernel in kernels:
        kernel.run(x, out)
    return out


def _through_bridge(kind: type[Spatial], x: Any, out: Any, parameters: tuple[Any, ...]) -> Any:
    if (device := choose_device(None)) is None:
        raise InputError("a CUDA array needs the OpenCL device of its card, not NumPy")
    result = _run(kind, cuda.to_opencl(x, device.shared_queue), None, parameters)
    if out is None:
        out = x.new_empty(result.shape) if hasattr(x, "new_empty") else np.empty_like(x, shape=result.shape)
    return cuda.fill(out, result)


def _through_host(kind: type[Spatial], x: Any, out: Any, parameters: tuple[Any, ...]) -> np.ndarray:
    x = np.asarray(x)
    operation = _operation(kind, x, parameters)
    shape = operation.output_shape
    if out is None:
        out = np.empty(shape, x.dtype)
    elif not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (shape, x.dtype) or not out.flags.writeable:
        raise InputError(f"out must be a writable NumPy array of {x.dtype}{list(shape)}")
    device = choose_device(None)
    if device is None or not (x.size and out.size):
        out[...] = operation.reference(x) if out.size else out
        return out
    queue = device.shared_queue
    with driver.driver_errors("moving an array"):
        sent = array_type()(queue, x.shape, x.dtype, data=device.upload(np.ascontiguousarray(x).view(np.uint8)))
        result = _run(kind, sent, None, parameters)
        host = out if out.flags.c_contiguous else np.empty(shape, x.dtype)
        driver.copy(queue, host.view(np.uint8), result.base_data)
    if host is not out:
        out[...] = host
    return out
