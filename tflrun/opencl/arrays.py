"""`pyopencl.array.Array`, the type in which callers pass and get device memory."""

import math
import sys
from typing import Any

import numpy as np
import pyopencl as cl


def alignment(array: Any) -> int:
    """The largest power of two, up to 128, that is sure to divide a device array's address."""
    memory, start = array.base_data, 0
    if isinstance(memory, cl.SVMPointer):
        start = memory.svm_ptr
    elif memory is not None and memory.flags & cl.mem_flags.USE_HOST_PTR:
        start = memory.get_host_array((1,), np.dtype(np.uint8)).ctypes.data
    return math.gcd(128, start, array.offset)


def is_array(candidate: object) -> bool:
    """Whether `candidate` is a `pyopencl.array.Array`."""
    return "pyopencl.array" in sys.modules and isinstance(candidate, array_type())


def array_type() -> Any:
    import pyopencl.array  # slow to import, and needed only by callers that have done so

    return pyopencl.array.Array
