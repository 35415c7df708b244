"""The memory of an input or output of a `CompiledModel`."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tflrun.core import limits
from tflrun.core.ir import Shape, type_name
from tflrun.errors import InputError, StateError
from tflrun.opencl import driver
from tflrun.opencl.heap import Allocation, Heap
from tflrun.opencl.tensor import Tensor, copy_into


class TensorBuffer:
    """It starts as zeros on the host. A model that uses it as a device tensor moves it into its heap for good."""

    def __init__(self, shape: Shape, dtype: DTypeLike) -> None:
        self.shape, self.dtype = tuple(shape), _plain(dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        limits.enforce("memory_bytes", self.nbytes, "a tensor needs {} bytes")
        self._host: np.ndarray | None = np.zeros(self.nbytes, np.uint8)
        self._allocation: Allocation | None = None
        self._borrowed = False  # whether `_host` is the caller's array
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()  # those whose bound calls may refer to it

    @classmethod
    def create_from_host_memory(cls, data_array: np.ndarray) -> Self:
        """A buffer whose memory is the array's: runs read what it holds then, and write their results into it."""
        if not _array(data_array).flags.c_contiguous:
            raise InputError("an array must be C-contiguous to be the memory of a TensorBuffer")
        buffer = cls((data_array.size,), data_array.dtype)
        buffer._host, buffer._borrowed = data_array.reshape(-1).view(np.uint8), True
        return buffer

    def write(self, data_array: np.ndarray) -> None:
        """Copy the array's bytes to the start of the buffer."""
        data = np.ascontiguousarray(_array(data_array)).reshape(-1).view(np.uint8)
        self._check(data.size)
        if self._host is not None:
            self._host[: data.size] = data
        else:
            self._assign(Tensor.of(data[None]))

    def read(self, num_elements: int, output_dtype: DTypeLike) -> np.ndarray:
        """A flat copy of the first elements."""
        dtype = _plain(output_dtype)
        self._check(num_elements * dtype.itemsize)
        if self._host is not None:
            return self._host[: num_elements * dtype.itemsize].view(dtype).copy()
        return self._tensor((num_elements,), dtype).read()[0]

    def get_tensor_details(self) -> dict[str, Any]:
        self._check(0)
        return {"dtype": type_name(self.dtype), "shape": list(self.shape)}

    def destroy(self) -> None:
        """Free its memory now."""
        self._host = self._allocation = None
        for model in self._models:
            model._calls.clear()

    def _check(self, nbytes: int) -> None:
        if self._host is None and self._allocation is None:
            raise InputError("the TensorBuffer has been destroyed")
        if not 0 <= nbytes <= self.nbytes:
            raise StateError(f"a TensorBuffer of {self.nbytes} bytes cannot hold {nbytes}")

    def _tensor(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """Its first bytes, wherever they are now, as a batch of one."""
        if self._allocation is None:
            return Tensor.of(np.ndarray((1, *shape), dtype, self._host))
        block, size = self._allocation.heap.block, math.prod(shape) * dtype.itemsize
        return Tensor((1, *shape), dtype, None, block, self._allocation.offset, size, True)

    def _assign(self, tensor: Tensor) -> None:
        """Copy a batch of one to its start, without a trip through the host if both are on one device."""
        self._check(math.prod(tensor.shape) * tensor.dtype.itemsize)
        if self._allocation is None:
            self._tensor(tensor.shape[1:], tensor.dtype).write(tensor.read())
            return
        block = self._allocation.heap.block
        if tensor.block and tensor.block.device.context != block.device.context:
            tensor = Tensor.of(tensor.read())
        with driver.driver_errors("copying a tensor to the device"):
            copy_into(block.queue, block.buffer, [(self._allocation.offset, tensor)])
            block.queue.finish()


def move_to(heap: Heap, buffers: Sequence[TensorBuffer]) -> None:
    """Make the heap the home of buffers that are on the host."""
    for buffer, allocation in zip(buffers, heap.allocate([buffer.nbytes for buffer in buffers])):
        with driver.driver_errors("copying a tensor to the device"):
            content = buffer._tensor(buffer.shape, buffer.dtype)
            copy_into(heap.block.queue, heap.block.buffer, [(allocation.offset, content)])
        buffer._allocation = allocation
        buffer._host = None


def _plain(dtype: DTypeLike) -> np.dtype:
    try:
        found = np.dtype(dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not a type of elements") from None
    if found.kind not in "biufcV" or found.hasobject:
        raise InputError(f"a TensorBuffer holds numbers, not {type_name(found)}: use Interpreter for strings")
    return found


def _array(candidate: Any) -> np.ndarray:
    if not isinstance(candidate, np.ndarray):
        raise InputError(f"a TensorBuffer takes a NumPy array, not {type(candidate).__name__}")
    _plain(candidate.dtype)
    return candidate
