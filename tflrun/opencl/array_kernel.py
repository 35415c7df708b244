"""Runs kernels on callers' `pyopencl` arrays, outside any model."""

import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tflrun.compiler import arena
from tflrun.compiler.plan import ALIGNMENT, constant_image
from tflrun.errors import InputError
from tflrun.kernels import select
from tflrun.kernels.codegen import entry
from tflrun.kernels.codegen.entry import Place
from tflrun.kernels.expr import MAX_ELEMENTS, Storage, Value, View
from tflrun.kernels.strides import row_major
from tflrun.kernels.target import Target
from tflrun.opencl import device as driver
from tflrun.opencl.device import Device, Queue


class Layout(NamedTuple):
    """All that a kernel bakes in about an array. In bytes: strides, and an offset as aligned as its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: np.dtype

    @classmethod
    def of(cls, array: Any, dtype: np.dtype) -> "Layout":
        return cls(array.shape, array.strides, driver.alignment(array) % ALIGNMENT, dtype)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: np.dtype) -> "Layout":
        return cls(shape, tuple(stride * dtype.itemsize for stride in row_major(shape)), 0, dtype)

    def view(self) -> View:
        size = self.dtype.itemsize
        reach = sum(abs(stride) * (n - 1) for n, stride in zip(self.shape, self.strides))
        if any(count % size for count in (self.offset, *self.strides)) or reach // size > MAX_ELEMENTS:
            raise InputError(
                f"an array with the strides {self.strides} is misaligned or spans over {MAX_ELEMENTS} elements"
            )
        storage = Storage(arena.align(self.offset + reach + size, ALIGNMENT))
        return View(self.shape, self.dtype, (), tuple(s // size for s in self.strides), self.offset // size, storage)


def overlap(a: Any, b: Any) -> bool:
    """Whether two device arrays may have a byte in common."""
    if not (a.size and b.size and a.base_data == b.base_data):
        return False

    def stand_in(array: Any) -> np.ndarray:
        """A NumPy array at a made-up address, which is never read."""
        layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.dtype.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (ALIGNMENT + array.offset, True)}))

    return np.may_share_memory(stand_in(a), stand_in(b), max_work=10_000)  # type: ignore[arg-type]


class BoundKernel:
    """One built kernel for arrays of the given layouts: the inputs of `build`, then the output."""

    def __init__(self, device: Device, build: Callable[..., Value], layouts: Sequence[Layout], plain: bool) -> None:
        *inputs, output = views = [layout.view() for layout in layouts]
        target = Target(device.caps)
        kernel = (select.plain if plain else select.best)(build(*inputs), output, target)
        if reason := kernel.validate(target):
            raise InputError(reason)
        launch = kernel.configure(target)
        places, size = {view.storage: Place(number, 0) for number, view in enumerate(views)}, 0
        for storage in dict.fromkeys(view.storage for view in launch.pointers if view.storage not in places):
            places[storage] = Place(len(views), size)
            size += arena.align(storage.nbytes, ALIGNMENT)
        text, (name,) = entry.separate([launch], places, target)
        self.name = kernel.name
        buffers, words = entry.buffers(launch, places), entry.words(launch, places)
        with driver.driver_errors("preparing a kernel"):
            self._constants = device.upload(constant_image(places, size))
            self._kernel = driver.kernel(device.build(text), name, [self._constants] * len(buffers) + words)
        self._buffers = [number for number in buffers if number < len(views)]
        self._offsets = [
            (len(buffers) + 2 * i, places[view.storage].buffer, view.offset * view.dtype.itemsize)
            for i, view in enumerate(launch.pointers)
            if view.storage.data is None
        ]
        self._assumed = [layout.offset for layout in layouts]
        self._bases = [0] * len(views)
        self._grid = (launch.tiles * target.caps.group_size,), (target.caps.group_size,)
        self._lock = threading.Lock()

    def run(self, queue: Queue, arrays: Sequence[Any]) -> None:
        """Enqueue it behind the arrays' events, and add its own to the output's."""
        bases = [array.offset - offset for array, offset in zip(arrays, self._assumed)]
        with self._lock, driver.driver_errors("launching a kernel"):
            for position, number in enumerate(self._buffers):
                self._kernel.set_arg(position, arrays[number].base_data)
            if bases != self._bases:
                for position, number, offset in self._offsets:
                    low, high = entry.offset_words(bases[number] + offset)
                    self._kernel.set_arg(position, np.uint32(low))
                    self._kernel.set_arg(position + 1, np.uint32(high))
                self._bases = bases
            events = [event for array in arrays for event in array.events]
            arrays[-1].add_event(driver.enqueue(queue, self._kernel, *self._grid, wait_for=events))
