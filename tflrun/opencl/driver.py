"""The OpenCL calls that need no `Device`, and the driver's errors as `DeviceError`."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np

from tflrun.errors import DeviceError
from tflrun.opencl import icd
from tflrun.opencl.binding import cl

EXTENSION = str(cl._cl.__file__)
DriverError = cl.Error
Buffer = cl.Buffer
MemoryObject = cl.MemoryObjectHolder
Queue = cl.CommandQueue
Event = cl.Event
QUEUE_OF_EVENT, STATUS_OF_EVENT = cl.event_info.COMMAND_QUEUE, cl.event_info.COMMAND_EXECUTION_STATUS
COMPLETE = cl.command_execution_status.COMPLETE
copy, enqueue = cl.enqueue_copy, cl.enqueue_nd_range_kernel

_NV_PINNED_ON_HOST = 3  # CL_MEM_LOCATION_HOST_NV | CL_MEM_PINNED_NV
_AROUND_THE_LOG = ("Build on <", "(options:", "(source saved as", "=====")
_used = _forked = False  # whether this process has used OpenCL, and whether one that it was forked from had
FORKED = (
    "this process was forked from one that had used OpenCL, whose drivers do not survive that: "
    "start workers with multiprocessing's 'spawn' method, or fork before the first use of tflrun"
)
_FULL = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")
MEMORY_ADVICE = "free device memory, or use a smaller batch or input, or another device"
# Drivers have no code of their own for a kernel that was stopped. NVIDIA's gives the first two, or an unknown one.
_STOPPED = ("OUT_OF_RESOURCES", "INVALID_COMMAND_QUEUE", "<unknown error", "EXEC_STATUS_ERROR", "DEVICE_NOT_AVAILABLE")
WATCHDOG_ADVICE = (
    "if this GPU drives a display, the display watchdog may have stopped a kernel that ran for seconds: "
    "start the program again with a smaller batch or input, or on a GPU without a display"
)


def refuse_after_fork() -> None:
    global _used
    if _forked:
        raise DeviceError(FORKED)
    _used = True


def _after_fork() -> None:
    global _forked
    _forked = _used


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def build_errors(message: str) -> str:
    """The first errors in the build log that PyOpenCL's message holds, or else the log's last lines."""
    summary, *lines = filter(None, (" ".join(line.split()) for line in message.splitlines()))
    log = [line for line in lines if not line.startswith(_AROUND_THE_LOG)]
    errors = [line for line in log if re.search(r"\b(error|fatal) ?:", line, re.IGNORECASE)]
    return "; ".join(line[:500] for line in errors[:3] or log[-3:] or [summary.partition(" - ")[0]])


def failure(doing: str, error: Exception) -> DeviceError:
    text = str(error).strip()
    if "BUILD_PROGRAM_FAILURE" in text:
        text = (
            f"{build_errors(text)}\nTry `--kernels simple`, a newer driver or another device, and please report this."
        )
    else:
        stopped = any(code in text for code in _STOPPED) and not text.startswith(("clCreate", "create_buffer"))
        advice = [MEMORY_ADVICE] * any(code in text for code in _FULL) + [WATCHDOG_ADVICE] * stopped
        text = "; ".join([text, *advice])
    return DeviceError(f"the OpenCL device failed while {doing}: {text}")


@contextmanager
def driver_errors(doing: str) -> Iterator[None]:
    refuse_after_fork()
    try:
        yield
    except cl.Error as error:
        raise failure(doing, error) from None


def new_context(device: cl.Device) -> cl.Context:
    """It takes a GPU's driver a third of a second, during which other threads can run."""
    if create := icd.function(EXTENSION, "clCreateContext"):
        create.restype = ctypes.c_void_p
        if handle := create(None, 1, ctypes.byref(ctypes.c_void_p(device.int_ptr)), None, None, None):
            return cl.Context.from_int_ptr(handle, retain=False)
    return cl.Context([device])


def extension(device: cl.Device, name: bytes) -> int:
    """The address of a function that PyOpenCL does not wrap, from the OpenCL library that PyOpenCL has loaded."""
    look_up = icd.function(EXTENSION, "clGetExtensionFunctionAddressForPlatform")
    if look_up is not None:
        look_up.restype, look_up.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p]
    if look_up is None or not (address := look_up(device.platform.int_ptr, name)):
        raise DeviceError(f"the OpenCL driver has no {name.decode()}")
    return address


def pinned_on_host(context: cl.Context, device: cl.Device, size: int) -> Buffer:
    pointer, flags, status = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int()
    if "cl_nv_create_buffer" not in device.extensions:
        raise DeviceError("the OpenCL driver has no cl_nv_create_buffer")
    signature = ctypes.CFUNCTYPE(pointer, pointer, flags, flags, ctypes.c_size_t, pointer, ctypes.POINTER(ctypes.c_int))
    create = signature(extension(device, b"clCreateBufferNV"))
    handle = create(context.int_ptr, cl.mem_flags.READ_WRITE, _NV_PINNED_ON_HOST, max(size, 1), None, status)
    if status.value:
        raise DeviceError(f"the OpenCL driver cannot pin {size} bytes of host memory (error {status.value})")
    return cast(Buffer, cl.Buffer.from_int_ptr(handle, retain=False))


def mapped(queue: Queue, buffer: Buffer) -> np.ndarray:
    """The buffer's bytes, zeroed. They stay mapped on the host."""
    access: Any = cl.map_flags.READ | cl.map_flags.WRITE
    host, _ = cl.enqueue_map_buffer(queue, buffer, access, 0, (buffer.size,), np.dtype(np.uint8))
    host[:] = 0
    return host


def set_argument(bound: cl.Kernel, position: int, argument: Buffer | int) -> None:
    """A number goes as a 32-bit word. `set_arg` would take 10 µs to find that it is no buffer."""
    if isinstance(argument, int):
        bound._set_arg_buf(position, np.uint32(argument))  # type: ignore[attr-defined]
    else:
        bound.set_arg(position, argument)


def kernel(program: cl.Program, name: str, arguments: Sequence[Buffer | int]) -> cl.Kernel:
    """A kernel with its arguments bound."""
    bound = cl.Kernel(program, name)
    for position, argument in enumerate(arguments):
        set_argument(bound, position, argument)
    return bound


def launcher(queue: Queue, bound: cl.Kernel, groups: int, group_size: int) -> Callable[..., Event]:
    return partial(enqueue, queue, bound, (groups * group_size,), (group_size,))


def in_order(queue: Queue) -> bool:
    return not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


def microseconds(first: Event, last: Event) -> float:
    """From the start of one finished command to the end of another, on a profiling queue."""
    return (last.profile.end - first.profile.start) / 1000
