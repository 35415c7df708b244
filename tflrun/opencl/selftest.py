"""The convolution that a driver must get right before its first use.

It is an int8 layer with a scale for each channel, generated as a model's would be.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflrun.compiler import arena
from tflrun.core import fixed_point
from tflrun.kernels import select
from tflrun.kernels.base import KernelSpec
from tflrun.kernels.codegen import entry
from tflrun.kernels.expr import View, apply, constant
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.target import Capabilities, Target
from tflrun.kernels.window.geometry import Window
from tflrun.ops.quantized import rescaled

# Runs the kernel of a name on a buffer and some words in so many work-groups, and returns the buffer.
Run = Callable[[str, np.ndarray, list[int], int], np.ndarray]

_SIDE, _CHANNELS, _OUTPUTS, _INPUT_ZERO = 32, 4, 32, -7  # a GPU's work-item then stores two vectors, as in most layers
_ALIGNMENT = 128


def _noise(*shape: int) -> np.ndarray:
    return (np.arange(1, math.prod(shape) + 1, dtype=np.uint32) ** 2 * 2654435761 >> 24).astype(np.int8).reshape(shape)


def _layer() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The input, the weights, the bias, and the factor from sums to outputs."""
    x, weights = _noise(1, _SIDE, _SIDE, _CHANNELS), _noise(_OUTPUTS, 3, 3, _CHANNELS)
    return x, weights, _noise(_OUTPUTS) * np.int32(100), np.linspace(0.0005, 0.002, _OUTPUTS)


def _on_numpy() -> np.ndarray:
    x, weights, bias, factors = _layer()
    padded = np.pad(x[0].astype(np.int32) - _INPUT_ZERO, ((1, 1), (1, 1), (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
    sums = np.einsum("yxchw,ohwc->yxo", patches, weights.astype(np.int32)) + bias
    return fixed_point.rescale(sums, *fixed_point.multiplier(factors)).clip(-128, 127).astype(np.int8).ravel()


def planned(caps: Capabilities) -> tuple[KernelSpec, View, View]:
    """The kernel, its input and its output. The tiles do not depend on how many compute units there are."""
    x, weights, bias, factors = _layer()
    given, output = View.empty(x.shape, np.int8), View.empty((*x.shape[:3], _OUTPUTS), np.int8)
    window = Window((_SIDE, _SIDE), (_SIDE, _SIDE), (3, 3), before=(1, 1))
    inputs = given, constant(weights.reshape(_OUTPUTS, -1)), constant(bias)
    sums = Convolution(output.shape, np.dtype(np.int32), inputs, window, _INPUT_ZERO)
    value = apply("CLAMP(x0, -128, 127)", np.int8, rescaled(sums, *fixed_point.multiplier(factors)))
    target = Target(replace(caps, compute_units=Capabilities.compute_units))
    return select.best(value, output, target).configure(target), given, output


class SelfTest:
    """`text` is the source of its program."""

    def __init__(self, caps: Capabilities) -> None:
        self._spec, self._given, self._output = planned(caps)
        self._places, self._size = {}, 0
        for storage in dict.fromkeys(view.storage for view in self._spec.pointers):
            self._places[storage] = entry.Place(0, self._size)
            self._size += arena.align(storage.nbytes, _ALIGNMENT)
        self.text, (self._name,) = entry.separate([self._spec], self._places, Target(caps))

    def problem(self, run: Run) -> str | None:
        """What is wrong with the driver's result, or None."""
        image, places, output = np.zeros(self._size, np.int8), self._places, self._output
        for storage, (_, offset) in places.items():
            if (data := _layer()[0] if storage is self._given.storage else storage.data) is not None:
                image[offset : offset + storage.nbytes] = data.reshape(-1).view(np.int8)
        image = run(self._name, image, entry.words(self._spec, places), self._spec.tiles)
        if wrong := np.count_nonzero(image[places[output.storage].offset :][: output.size] != _on_numpy()):
            return f"its driver miscompiles kernels: {wrong} of a test convolution's {output.size} results are wrong"
        return None
