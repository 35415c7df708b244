"""`pyopencl.array.Array`, the type in which callers pass and get device memory."""

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tflrun.opencl import driver
from tflrun.opencl.binding import cl

_HOST_POINTER = cl.mem_flags.USE_HOST_PTR


def alignment(array: Any) -> int:
    """The largest power of two, up to 128, that is sure to divide a device array's address."""
    memory, start = array.base_data, 0
    if isinstance(memory, cl.MemoryObjectHolder):
        if memory.flags & _HOST_POINTER:
            start = memory.get_host_array((1,), np.dtype(np.uint8)).ctypes.data
    elif memory is not None:
        start = memory.svm_ptr
    return math.gcd(128, start, array.offset)


def description(array: Any) -> tuple[Any, ...]:
    """All that decides whether a kernel suits an array. Most other objects raise `AttributeError`."""
    memory = array.base_data
    aligned = type(memory) is cl.Buffer and not memory.flags & _HOST_POINTER and not array.offset
    start = 128 if aligned else alignment(array)
    return type(array), array.context, array.shape, array.dtype, array.strides, start


def is_array(candidate: object) -> bool:
    """Whether `candidate` is a `pyopencl.array.Array`."""
    return "pyopencl.array" in sys.modules and isinstance(candidate, array_type())


def is_cuda(candidate: object) -> bool:
    """Whether `candidate` is a CUDA tensor of PyTorch or an array of CuPy, which NumPy cannot view."""
    return getattr(candidate, "is_cuda", False) is True or type(candidate).__module__.partition(".")[0] == "cupy"


@cache
def array_type() -> Any:
    import pyopencl.array  # slow to import, and needed only by callers that have done so

    return pyopencl.array.Array


def allocator(queue: cl.CommandQueue, shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], Any]:
    """A function that gives new arrays. `empty_like` skips the constructor's checks, which take 50 µs."""
    import pyopencl.array

    with driver.driver_errors("allocating a result"):
        model = pyopencl.array.Array(queue, shape, dtype, data=cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 1))

    def new() -> Any:
        try:
            return pyopencl.array.empty_like(model)
        except driver.DriverError as error:
            raise driver.failure("allocating a result", error) from None

    return new
