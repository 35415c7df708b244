"""Fully connected layers with few rows, for a loop that one work-group of a GPU runs alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.elementwise.narrow import floats
from tflrun.kernels.expr import Code, Load, Value, View, constant, source
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target

_MOST_SUMS = 16  # of a work-item
_LOADS_AHEAD = 8  # of 16 bytes each
_BYTES_PER_CYCLE = 64  # that reach a compute unit


@dataclass(frozen=True, eq=False)
class StepProduct(Kernel):
    """A work-item sums `outputs` outputs of every row. The weights stay in the cache from one iteration to the next."""

    main: Convolution
    outputs: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, Convolution) or target.caps.cpu or target.slots > 1:
            return
        plain = main.window.pointwise and main.groups == 1 and main.repackable and main.rows <= _MOST_SUMS
        if plain and (not main.integer or (main.on_signed_weights and not main.signed_weight_zero)):
            outputs = min(ceil_div(main.outputs, target.caps.group_size), _MOST_SUMS // main.rows, 4)
            kernel = cls(value, output, main, outputs)
            if 16 * main.rows * kernel._chunks <= target.caps.local_bytes // 2:
                yield kernel

    @property
    def _chunk(self) -> int:
        return 16 // self.main.inputs[0].dtype.itemsize

    @property
    def _ahead(self) -> int:
        chunks = ceil_div(self.main.depth, self._chunk)
        return ceil_div(chunks, ceil_div(chunks, _LOADS_AHEAD // self.outputs))

    @property
    def _chunks(self) -> int:
        return ceil_div(self.main.depth, self._chunk * self._ahead) * self._ahead

    def cost(self, target: Target) -> float:
        conv, group = self.main, target.caps.group_size
        loading = ceil_div(conv.rows * conv.depth, group) * conv.inputs[0].work(1)
        storing = ceil_div(conv.outputs, group) * conv.rows * super().epilogue(target).work(1)
        products = self._chunks * max(conv.outputs, 128) * max(16 / _BYTES_PER_CYCLE, conv.rows / 16)
        return float(cost.gpu_time(target, 1, 3 * (loading + storing) + products, cost.TRIP_CYCLES / 2))

    def _weights(self) -> Load:
        """[chunk of the depth, output, 16 bytes or 4 floats], so that neighbouring work-items read neighbours."""
        conv = self.main
        data = conv.signed_weights.views[0].data
        assert data is not None
        padded = np.pad(data.reshape(conv.outputs, conv.depth), ((0, 0), (0, self._chunks * self._chunk - conv.depth)))
        packed = np.ascontiguousarray(padded.reshape(conv.outputs, self._chunks, self._chunk).swapaxes(0, 1))
        return Load(floats(constant(packed.view(np.int32) if conv.integer else packed)), 4, 4 * conv.outputs)

    def epilogue(self, target: Target) -> Value:
        return self.around(self.main.biased(self.main.offset_bias()))

    def body(self, target: Target) -> Body:
        conv, x = self.main, self.main.inputs[0]
        sizes = {"CHUNK": self._chunk, "CHUNKS": self._chunks, "AHEAD": self._ahead, "EACH": self.outputs}
        loads = {"x": Load(x, 1, x.columns), "weights": self._weights()}
        code = Code(source("rnn/step_product"), {"X": x.dtype, **sizes, **conv.defines()}, loads)
        return Body(code, 1, 1, conv.columns, 16 * conv.rows * self._chunks)
