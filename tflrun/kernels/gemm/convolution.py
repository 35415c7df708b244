"""What a convolution computes, and its plain code."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tflrun.kernels.elementwise.narrow import Widened
from tflrun.kernels.expr import Code, Load, Produced, Value, View, apply, constant, data_of, source
from tflrun.kernels.target import Target
from tflrun.kernels.window.geometry import Window


@dataclass(frozen=True, eq=False)
class Filtered(Value):
    """Sums over a window of (input - input_zero) * (weight - weight_zero), plus a bias: the three inputs."""

    window: Window
    input_zero: int = 0
    weight_zero: int = 0

    @property
    def integer(self) -> bool:
        return self.dtype.kind == "i"

    def padding(self, width: int) -> np.generic:
        """One lane of the `word_type` of `width` input elements that lie outside the input."""
        zeros = np.full(width, self.input_zero, self.inputs[0].dtype)
        return zeros[0] if zeros.itemsize >= 4 else zeros.view(f"u{min(zeros.nbytes, 4)}")[0]


@dataclass(frozen=True, eq=False)
class Convolution(Filtered):
    """The inputs are an NHWC tensor, weights [outputs, taps * channels of a group] and a bias [outputs]."""

    overflow: View | None = None  # if set, a kernel may round the factors to float16, and sets this error flag

    @property
    def is_anchor(self) -> bool:
        return True

    @property
    def widest(self) -> int:
        return 1

    @property
    def rows(self) -> int:
        return self.size // self.columns

    @property
    def depth(self) -> int:
        """K: the length of the reduction."""
        return self.inputs[1].columns

    @property
    def channels(self) -> int:
        """Input channels of one group."""
        return self.depth // self.window.taps

    @property
    def groups(self) -> int:
        return self.inputs[0].columns // self.channels

    @property
    def outputs(self) -> int:
        """Output channels of one group."""
        return self.columns // self.groups

    @property
    def constant(self) -> bool:
        """Whether the weights are known before the model runs."""
        return self.inputs[1].is_constant

    @property
    def repackable(self) -> bool:
        """Whether the weights are a constant whose elements stand for themselves, so that they can take any order."""
        weights = self.inputs[1]
        return self.constant and isinstance(weights.inputs[0] if isinstance(weights, Widened) else weights, View)

    @property
    def on_bytes(self) -> bool:
        return self.dtype == np.int32 and all(value.dtype.itemsize == 1 for value in self.inputs[:2])

    @property
    def on_signed_weights(self) -> bool:
        """Whether a kernel can multiply the input's bytes as they are by `signed_weights`, and add `offset_bias`."""
        return self.on_bytes and (self.input_zero == 0 or self.inputs[1].data is not None)

    @property
    def signed_weight_zero(self) -> int:
        return self.weight_zero - (128 if self.inputs[1].dtype == np.uint8 else 0)

    @cached_property
    def signed_weights(self) -> Value:
        """Unsigned bytes move down by 128, with their zero point."""
        weights = self.inputs[1]
        if weights.dtype != np.uint8:
            return weights
        if (data := data_of(weights)) is not None:
            return constant((data ^ np.uint8(128)).view(np.int8))
        return apply("AS(VEC(char), (VEC(uchar))(x0 ^ (uchar)128))", np.int8, weights, cost=0.25, on_vectors=True)

    def offset_bias(self) -> Value:
        """The bias, less what the input's zero point adds to each sum."""
        bias = self.inputs[2]
        if not self.input_zero or (weights := self.inputs[1].data) is None:
            return bias
        offsets = self.input_zero * (weights.sum(axis=1, dtype=np.int64) - self.depth * self.weight_zero)
        if (known := data_of(bias)) is None:
            return apply("x0 - x1", np.int32, bias, constant(offsets.astype(np.int32)), on_vectors=True)
        return constant((known - offsets).astype(np.int32))

    def biased(self, bias: Value) -> Value:
        """The value of a kernel's accumulators once `bias` is added."""
        return apply("x0 + x1", self.dtype, Produced(self.shape, self.dtype, ()), bias, on_vectors=True)

    def defines(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "DEPTH": self.depth, "CHANNELS": self.channels, "OUTPUTS": self.outputs}
        return sizes | {"GROUPS": self.groups} | self.window.defines()

    def code(self, width: int, columns: int, target: Target) -> Code:
        loads = {name: Load(value, 1, value.columns) for name, value in zip(("x", "weights", "bias"), self.inputs)}
        scalars = {"input_zero": self.dtype.type(self.input_zero), "weight_zero": self.dtype.type(self.weight_zero)}
        return Code(source("gemm/convolution"), self.defines(), loads, scalars=scalars)

    def own_work(self, width: int) -> float:
        return self.depth * (self.inputs[0].work(1) + 30)
