"""PyTorch's layers as the operators that its converter writes for them, over named weights in PyTorch's layouts."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tools.builder import Builder, Tensor, const

Shape = tuple[int, ...]
Weights = Callable[[str, Shape], np.ndarray]
Affine = tuple[np.ndarray, np.ndarray]


def random_weights(seed: int) -> Weights:
    """Matrices that keep the variance of their input, gains and variances near 1, and biases near 0."""
    generator = np.random.default_rng(seed)

    def draw(name: str, shape: Shape) -> np.ndarray:
        values = generator.random(shape, np.float32) - 0.5
        if len(shape) > 1:
            return values * math.sqrt(12 / math.prod(shape[1:]))
        return values * 0.2 + name.endswith(("weight", "running_var"))

    return draw


def stored_weights(arrays: Mapping[str, np.ndarray]) -> Weights:
    def find(name: str, shape: Shape) -> np.ndarray:
        if arrays[name].shape != shape:
            raise ValueError(f"the weights {name} have the shape {arrays[name].shape}, not {shape}")
        return arrays[name].astype(np.float32, copy=False)

    return find


def floats(data: Any) -> Tensor:
    return const(data, "float32")


class Normalized(NamedTuple):
    """A layer norm before its gain and bias, which the converter folds into the next layer where that has a bias."""

    tensor: int
    gain: np.ndarray
    bias: np.ndarray


class Network:
    """Tensors are the builder's indices. Every one gets its true shape, as in a converted file."""

    def __init__(self, weights: Weights) -> None:
        self.builder, self.weights = Builder(), weights

    def shape(self, x: int | Tensor) -> Shape:
        return tuple((x if isinstance(x, Tensor) else self.builder.specs[x]).shape)

    def input(self, name: str, shape: Shape, dtype: str = "float32") -> int:
        return self.builder.input(Tensor(dtype, shape, name=name))

    def finish(self, output: int) -> bytes:
        inputs = {self.builder.specs[index].name: index for index in self.builder.inputs}
        self.builder.signature("serving_default", inputs, {"output": output})
        return self.builder.finish(output)

    def op(self, name: str, inputs: list[Any], shape: Shape, dtype: str = "float32", **options: Any) -> int:
        return self.builder.op(name, inputs, Tensor(dtype, shape), **options)

    def elementwise(self, name: str, *inputs: int | Tensor, dtype: str = "float32", **options: Any) -> int:
        return self.op(name, list(inputs), np.broadcast_shapes(*map(self.shape, inputs)), dtype, **options)

    def reshape(self, x: int, *shape: int) -> int:
        return self.op("RESHAPE", [x, const(shape)], shape, self.builder.specs[x].dtype)

    def transpose(self, x: int, *order: int) -> int:
        return self.op("TRANSPOSE", [x, const(order)], tuple(self.shape(x)[axis] for axis in order))

    def reduce(self, name: str, x: int, axes: list[int], keep: bool = False) -> int:
        shape = tuple(1 if i in axes else n for i, n in enumerate(self.shape(x)) if keep or i not in axes)
        return self.op(name, [x, const(axes)], shape, keep_dims=keep)

    def pad(self, x: int, rows: int, columns: int, value: float = 0) -> int:
        n, height, width, channels = self.shape(x)
        inputs = [x, const([[0, 0], [rows, rows], [columns, columns], [0, 0]]), *([floats(value)] if value else [])]
        return self.op("PADV2" if value else "PAD", inputs, (n, height + 2 * rows, width + 2 * columns, channels))

    def parameters(self, name: str, *shape: int) -> Affine:
        return self.weights(f"{name}.weight", shape), self.weights(f"{name}.bias", shape[:1])

    def conv(self, x: int, parameters: Affine, stride: Shape, padded: bool = True, activation: str = "NONE") -> int:
        """A padded convolution has half a filter of zeros on each side, which is SAME only without a stride."""
        filters, bias = parameters
        same = padded and stride == (1, 1) and filters.shape[2:] != (1, 1)
        if padded and not same and filters.shape[2:] != (1, 1):
            x = self.pad(x, filters.shape[2] // 2, filters.shape[3] // 2)
        size = [n if same else (n - k) // s + 1 for n, k, s in zip(self.shape(x)[1:3], filters.shape[2:], stride)]
        return self.op(
            "CONV_2D",
            [x, floats(filters.transpose(0, 2, 3, 1)), floats(bias)],
            (1, *size, len(filters)),
            padding="SAME" if same else "VALID",
            stride_h=stride[0],
            stride_w=stride[1],
            fused_activation_function=activation,
        )

    def conv_batch_norm(
        self, x: int, conv: str, norm: str, channels: int, size: int, stride: int = 1, activation: str = "NONE"
    ) -> int:
        filters = self.weights(f"{conv}.weight", (channels, self.shape(x)[3], size, size))
        gain, bias = self.parameters(norm, channels)
        mean, variance = (self.weights(f"{norm}.running_{moment}", (channels,)) for moment in ("mean", "var"))
        scale = gain / np.sqrt(variance + 1e-5)
        folded = filters * scale[:, None, None, None], bias - mean * scale
        return self.conv(x, folded, (stride, stride), activation=activation)

    def layer_norm(self, x: int, name: str, epsilon: float) -> Normalized:
        _, tokens, width = self.shape(x)
        mean = self.reduce("MEAN", x, [0, 2])
        squares = self.elementwise("SQUARED_DIFFERENCE", x, self.reshape(mean, 1, tokens, 1))
        variance = self.reduce("MEAN", squares, [0, 2])
        scale = self.elementwise("RSQRT", self.elementwise("ADD", variance, floats(epsilon)))
        shift = self.elementwise("SUB", floats(0), self.elementwise("MUL", scale, mean))
        scaled = self.elementwise("MUL", x, self.reshape(scale, 1, tokens, 1))
        shifted = self.elementwise("ADD", scaled, self.reshape(shift, 1, tokens, 1))
        return Normalized(shifted, *self.parameters(name, width))

    def affine(self, x: Normalized) -> int:
        return self.elementwise("ADD", self.elementwise("MUL", x.tensor, floats(x.gain)), floats(x.bias))

    def linear(
        self, x: int | Normalized, name: str, units: int, scale: float = 1, biased: bool = True, flat: bool = False
    ) -> int:
        """`scale` multiplies the result. A `flat` result has no batch axis."""
        *outer, width = self.shape(x.tensor if isinstance(x, Normalized) else x)
        matrix = self.weights(f"{name}.weight", (units, width))
        bias = self.weights(f"{name}.bias", (units,)) if biased else None
        if isinstance(x, Normalized):
            x, matrix, bias = x.tensor, matrix * x.gain, bias + matrix @ x.bias
        inputs = [x, floats(matrix * scale), floats(bias * scale) if biased else None]
        shape = (math.prod(outer), units) if flat else (*outer, units)
        return self.op("FULLY_CONNECTED", inputs, shape, keep_num_dims=not flat)

    def additive_mask(self, allowed: int) -> int:
        return self.elementwise("SELECT_V2", allowed, floats(0), floats(-np.inf))

    def attention(
        self, x: Normalized, names: list[str], heads: int, mask: int | None = None, key_bias: bool = True
    ) -> int:
        """`names` are those of the query, key, value and output projections. The result has no batch axis."""
        _, tokens, width = self.shape(x.tensor)
        depth = width // heads

        def split(projected: int, *order: int) -> int:
            by_head = self.transpose(self.reshape(projected, 1, tokens, heads, depth), *order)
            return self.reshape(by_head, *self.shape(by_head)[1:])

        query = split(self.linear(x, names[0], width, scale=depth**-0.5), 0, 2, 1, 3)
        key = split(self.linear(x if key_bias else self.affine(x), names[1], width, biased=key_bias), 0, 2, 3, 1)
        value = split(self.linear(x, names[2], width), 0, 2, 1, 3)
        scores = self.op("BATCH_MATMUL", [query, key], (heads, tokens, tokens))
        scores = self.reshape(scores, 1, *self.shape(scores)) if mask is None else self.elementwise("ADD", scores, mask)
        shares = self.reshape(self.elementwise("SOFTMAX", scores, beta=1.0), heads, tokens, tokens)
        mixed = self.op("BATCH_MATMUL", [shares, value], (heads, tokens, depth))
        joined = self.transpose(self.reshape(mixed, 1, heads, tokens, depth), 0, 2, 1, 3)
        return self.linear(self.reshape(joined, tokens, width), names[3], width)

    def feed_forward(self, x: Normalized, up: str, down: str) -> int:
        width = self.shape(x.tensor)[2]
        return self.linear(self.elementwise("GELU", self.linear(x, up, 4 * width)), down, width, flat=True)
