"""A batch of frames on the device, resized and normalised there to the same bits that the host gives."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tflrun.compiler.layout import ALIGNMENT
from tflrun.kernels.expr import Position, Value, apply, constant
from tflrun.kernels.spatial.resample import Resample, inter_linear
from tflrun.kernels.window.pad import pad
from tflrun.opencl import driver
from tflrun.opencl.array_kernel import ArrayKernel, Layout
from tflrun.opencl.arrays import array_type
from tflrun.opencl.device import Device
from tflrun.tasks.media.pictures import Viewport, place
from tflrun.tasks.media.pixels import Pixels

_FAMILIAR = 4  # a size gets its kernels with this many frames; a build costs more than a few on the host
_MOST_SIZES = 4
_LUMA = "(19595 * x0 + 38470 * x1 + 7471 * x2 + 32768) >> 16"  # Pillow's
_BYTE = np.dtype(np.uint8)


class _Kernels(NamedTuple):
    """For frames of one size. Pillow resamples rows first and rounds them to bytes; a letterbox resizes both axes."""

    across: ArrayKernel
    down: ArrayKernel
    frame: Any
    narrowed: Any
    viewport: Viewport


class DeviceFit:
    @staticmethod
    def suits(pixels: Pixels) -> bool:
        """Whether the input holds one picture, of a fixed size."""
        spec, axes = pixels.spec, pixels.layout
        if axes is None or -1 in (spec.shape_signature[axes.rows], spec.shape_signature[axes.columns]):
            return False
        return math.prod(spec.shape) == spec.shape[axes.rows] * spec.shape[axes.columns] * axes.channels

    def __init__(self, device: Device, pixels: Pixels, fit: str, batch_size: int) -> None:
        self._device, self._pixels, self._fit, spec = device, pixels, fit, pixels.spec
        with driver.driver_errors("allocating a batch of frames"):
            self._queue = device.queue()
            zeros = device.upload(np.zeros(batch_size * spec.nbytes, np.uint8))  # for the rows of a short batch
            self._stack = array_type()(self._queue, (batch_size, *spec.shape), spec.dtype, data=zeros)
        self._rows = [self._stack[row] for row in range(batch_size)]
        self._seen, self._kernels = Counter[tuple[int, ...]](), dict[tuple[int, ...], _Kernels | None]()

    def put(self, row: int, frame: np.ndarray) -> Viewport:
        """The frame is read by the time that this returns."""
        with driver.driver_errors("sending a frame"):
            if frame.shape not in self._kernels and len(self._kernels) < _MOST_SIZES:
                self._seen[frame.shape] += 1
                if self._seen[frame.shape] >= _FAMILIAR:
                    self._kernels[frame.shape] = self._proven(frame.shape, row)
            if kernels := self._kernels.get(frame.shape):
                return self._run(kernels, frame, row)
            array, viewport, _ = self._pixels.array(Image.fromarray(frame), self._fit)
            driver.copy(self._queue, self._stack.data, np.ascontiguousarray(array), dst_offset=self._rows[row].offset)
            return viewport

    def finished(self) -> Any:
        """The batch, as a device array."""
        with driver.driver_errors("fitting frames"):
            self._queue.finish()
        return self._stack

    def _run(self, kernels: _Kernels, frame: np.ndarray, row: int) -> Viewport:
        driver.copy(self._queue, kernels.frame.data, np.ascontiguousarray(frame))
        kernels.across.run(kernels.frame, kernels.narrowed)
        kernels.down.run(kernels.narrowed, self._rows[row])
        return kernels.viewport

    def _proven(self, shape: tuple[int, ...], row: int) -> _Kernels | None:
        """None unless they give the host's bits for noise. Pillow takes other paths for some extreme shapes."""
        noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        expected, _, _ = self._pixels.array(Image.fromarray(noise), self._fit)
        self._run(kernels := self._built(shape), noise, row)
        return kernels if self._rows[row].get().tobytes() == expected.tobytes() else None

    def _built(self, shape: tuple[int, ...]) -> _Kernels:
        spec, axes, table = self._pixels.spec, self._pixels.layout, self._pixels.conversion[0]
        assert axes is not None
        size, bits = (spec.shape[axes.columns], spec.shape[axes.rows]), np.dtype(f"u{spec.dtype.itemsize}")
        placed = place((shape[1], shape[0]), size, self._fit, self._pixels.letterbox)
        spans = [slice(start, start + length) for start, length in zip(placed.corner, placed.size)]

        def resampled(x: Value, axis: int) -> Value:
            """`axis` is the placement's: 0 for x."""
            span = placed.crop[axis], placed.crop[axis + 2]
            return Resample.of(x, 1 - axis, size[axis], span, spans[axis], placed.fill)

        def across(x: Value) -> Value:
            x = x if axes.channels == 3 else apply(_LUMA, _BYTE, *(x.slice(2, c, 1) for c in range(3)))
            return inter_linear(x, *placed.taps) if placed.taps else resampled(x, 0)

        def down(x: Value) -> Value:
            margins = [(span.start, length - span.stop) for span, length in zip(spans, size)]
            y = pad(x, [*margins[::-1], (0, 0)], placed.fill) if placed.taps else resampled(x, 1)
            if self._pixels.bgr:
                y = y.select([*map(range, y.shape[:2]), range(axes.channels)[::-1]])
            if table is not None:
                levels = constant(np.ascontiguousarray(table.T).view(bits))
                y = apply("levels[256 * x1 + x0]", bits, y, Position.along(y.shape, 2), levels=levels)
            return (y.transpose((2, 0, 1)) if axes.channels_first else y).reshape(spec.shape)

        between = placed.size[::-1] if placed.taps else (shape[0], size[0])
        source, narrowed = Layout.dense(shape, _BYTE), Layout.dense((*between, axes.channels), _BYTE)
        result = Layout.dense(spec.shape, bits)._replace(offset=math.gcd(spec.nbytes, ALIGNMENT) % ALIGNMENT)
        return _Kernels(
            ArrayKernel(self._device, self._queue, across, [source, narrowed], plain=False),
            ArrayKernel(self._device, self._queue, down, [narrowed, result], plain=False),
            array_type()(self._queue, source.shape, _BYTE),
            array_type()(self._queue, narrowed.shape, _BYTE),
            placed.viewport,
        )
