"""Copies between CUDA arrays, such as PyTorch's and CuPy's, and OpenCL on the same NVIDIA card.

Neither interface can address the other's allocations. Both can map memory that CUDA has made exportable, so the copies
pass through one such buffer, and the host waits for each side before the other goes on.
"""

import ctypes
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tflrun.errors import DeviceError, InputError
from tflrun.opencl import driver
from tflrun.opencl.arrays import array_type
from tflrun.opencl.binding import cl
from tflrun.opencl.driver import Buffer, Queue

_PINNED = _POSIX_FILE = _ON_DEVICE = 1  # CUDA's types of allocation, of handle and of location
_READ_WRITE, _DEVICE_ORDINAL = 3, 9
_CL_OPAQUE_FD, _CL_DEVICE_LIST, _CL_DEVICE_UUID = 0x2060, 0x2051, 0x106A
_LOCK = threading.Lock()


class Description(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    address: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def describe(x: Any, writing: bool = False) -> Description:
    try:
        given = x.__cuda_array_interface__
    except (AttributeError, TypeError, RuntimeError, KeyError) as error:
        raise InputError(f"this {type(x).__name__} is no usable CUDA array: {error}") from None
    shape, dtype, (address, read_only) = tuple(given["shape"]), np.dtype(given["typestr"]), given["data"]
    dense = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if any(n > 1 and stride != wanted for n, stride, wanted in zip(shape, given.get("strides") or (), dense)):
        raise InputError("a CUDA array must be C-contiguous")
    if writing and read_only:
        raise InputError("the CUDA array is read-only")
    return Description(shape, dtype, address)


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"CUDA arrays need NVIDIA's driver on Linux: {error}") from None


def _cuda(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise DeviceError(f"CUDA failed in {name} with error {status}")


class _Bridge:
    """The buffer that one OpenCL context shares with the primary CUDA context of its card. It grows as needed."""

    def __init__(self, context: cl.Context, device: cl.Device, ordinal: int) -> None:
        self._opencl = ctypes.CDLL(cl._cl.__file__)
        card, uuids = c_int(), [ctypes.create_string_buffer(16) for _ in range(2)]
        _cuda("cuDeviceGet", byref(card), ordinal)
        _cuda("cuDeviceGetUuid_v2", uuids[0], card)
        self._opencl.clGetDeviceInfo(c_void_p(device.int_ptr), _CL_DEVICE_UUID, c_size_t(16), uuids[1], None)
        if uuids[0].raw != uuids[1].raw:
            raise InputError(f"the array is on CUDA device {ordinal}, which is not {device.name.strip()} here")
        if "cl_khr_external_memory_opaque_fd" not in device.extensions:
            raise DeviceError("CUDA arrays need cl_khr_external_memory_opaque_fd: update the driver")
        self._context, self._device, self._ordinal, self._primary = context, device, ordinal, c_void_p()
        _cuda("cuDevicePrimaryCtxRetain", byref(self._primary), card)
        self._address, self._size, self._buffer = c_uint64(), c_size_t(), Buffer(context, cl.mem_flags.READ_WRITE, 1)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _cuda("cuCtxPushCurrent_v2", self._primary)
        try:
            yield
        finally:
            _cuda("cuCtxPopCurrent_v2", byref(c_void_p()))

    def reserve(self, size: int) -> None:
        if size <= self._size.value:
            return
        with self._current():
            if self._size.value:
                self._buffer.release()
                _cuda("cuMemUnmap", self._address, self._size)
                _cuda("cuMemAddressFree", self._address, self._size)
                self._size = c_size_t()
            kind = (c_int * 8)(_PINNED, _POSIX_FILE, _ON_DEVICE, self._ordinal)
            unit, handle, file, zero = c_size_t(), c_uint64(), c_int(), c_uint64()
            _cuda("cuMemGetAllocationGranularity", byref(unit), kind, 0)
            rounded = c_size_t(-(-size // unit.value) * unit.value)
            _cuda("cuMemCreate", byref(handle), rounded, kind, zero)
            _cuda("cuMemAddressReserve", byref(self._address), rounded, zero, zero, zero)
            _cuda("cuMemMap", self._address, rounded, zero, handle, zero)
            access = (c_int * 3)(_ON_DEVICE, self._ordinal, _READ_WRITE)
            _cuda("cuMemSetAccess", self._address, rounded, access, c_size_t(1))
            _cuda("cuMemExportToShareableHandle", byref(file), handle, _POSIX_FILE, zero)
            _cuda("cuMemRelease", handle)  # the mapping keeps the memory
        create, status = self._opencl.clCreateBufferWithProperties, c_int()
        create.restype, flags = c_void_p, c_uint64(cl.mem_flags.READ_WRITE)
        properties = (c_uint64 * 6)(_CL_OPAQUE_FD, file.value, _CL_DEVICE_LIST, self._device.int_ptr, 0, 0)
        made = create(c_void_p(self._context.int_ptr), properties, flags, rounded, None, byref(status))
        if status.value:
            raise DeviceError(f"the OpenCL driver cannot import CUDA's memory (error {status.value})")
        self._buffer, self._size = Buffer.from_int_ptr(made, retain=False), rounded  # type: ignore[assignment]

    def copy_in_cuda(self, x: Description, inward: bool) -> None:
        """It waits for all streams, since PyTorch does not say which of them uses an array."""
        ends = self._address, c_uint64(x.address)
        with self._current():
            _cuda("cuCtxSynchronize")
            _cuda("cuMemcpyDtoD_v2", *(ends if inward else ends[::-1]), c_size_t(x.nbytes))
            _cuda("cuCtxSynchronize")

    @contextmanager
    def in_opencl(self, queue: Queue) -> Iterator[Buffer]:
        self._hand_over(queue, b"clEnqueueAcquireExternalMemObjectsKHR")
        try:
            yield self._buffer
        finally:
            self._hand_over(queue, b"clEnqueueReleaseExternalMemObjectsKHR")
            queue.finish()

    def _hand_over(self, queue: Queue, name: bytes) -> None:
        signature = ctypes.CFUNCTYPE(c_int, c_void_p, c_uint, c_void_p, c_uint, c_void_p, c_void_p)
        function = signature(driver.extension(self._device, name))
        if status := function(queue.int_ptr, 1, byref(c_void_p(self._buffer.int_ptr)), 0, None, None):
            raise DeviceError(f"the OpenCL driver failed in {name.decode()} with error {status}")


_bridges = cache(_Bridge)


def _bridge(queue: Queue, x: Description) -> _Bridge:
    ordinal = c_int()
    _cuda("cuPointerGetAttribute", byref(ordinal), _DEVICE_ORDINAL, c_uint64(x.address))
    bridge = _bridges(queue.context, queue.device, ordinal.value)
    bridge.reserve(x.nbytes)
    return bridge


def to_opencl(x: Any, queue: Queue) -> Any:
    """A copy of a CUDA array as a `pyopencl.array.Array`, on an in-order queue."""
    source = describe(x)
    with _LOCK, driver.driver_errors("copying a CUDA array"):
        array = array_type()(queue, source.shape, source.dtype)
        if source.nbytes:
            bridge = _bridge(queue, source)
            bridge.copy_in_cuda(source, inward=True)
            with bridge.in_opencl(queue) as shared:
                driver.copy(queue, array.base_data, shared, byte_count=source.nbytes)
    return array


def fill(out: Any, array: Any) -> Any:
    """Copy a new `pyopencl.array.Array` of an in-order queue to the CUDA array `out`, and return that."""
    sink, queue = describe(out, writing=True), array.queue
    if (sink.shape, sink.dtype) != (array.shape, array.dtype):
        raise InputError(f"out must be {array.dtype}{list(array.shape)}, not {sink.dtype}{list(sink.shape)}")
    with _LOCK, driver.driver_errors("copying to a CUDA array"):
        if sink.nbytes:
            bridge = _bridge(queue, sink)
            with bridge.in_opencl(queue) as shared:
                driver.copy(queue, shared, array.base_data, byte_count=sink.nbytes)
            bridge.copy_in_cuda(sink, inward=False)
    return out
