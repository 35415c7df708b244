"""What all layers with weights share: products, then the bias, requantisation and the fused activation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflrun.core.ir import Operator
from tflrun.kernels.elementwise.narrow import floats
from tflrun.kernels.expr import Value, apply, constant, data_of
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.ops import quantized as q
from tflrun.ops.linear import hybrid
from tflrun.ops.linear.matrix_vector import matrix_vector
from tflrun.ops.linear.operands import (
    MATRIX_PRODUCTS,
    is_hybrid,
    zero_points,
)
from tflrun.ops.linear.product import Product, arranged
from tflrun.ops.linear.requantize import requantize, requantized
from tflrun.ops.registry import Lowering


def _free_activation(op: Operator) -> tuple[Callable[[np.ndarray], np.ndarray], str] | None:
    """LiteRT's hybrid matrix products keep infinities, and know more activations than a clamp."""
    if not (op.name in MATRIX_PRODUCTS and (is_hybrid(op) or op.name == "BATCH_MATMUL")):
        return None
    functions: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
        "NONE": (np.asarray, "x0"),
        "TANH": (np.tanh, "tanh(x0)"),
        "SIGN_BIT": (np.signbit, "signbit(x0)"),
        "RELU": (lambda x: np.fmax(x, 0), "x0 > 0 ? x0 : 0"),
    }
    return functions.get(op.activation)


def evaluate(
    op: Operator,
    multiply: Callable[[np.ndarray, np.ndarray], np.ndarray],
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray | None = None,
) -> np.ndarray:
    """The layer in NumPy. `multiply` gives the accumulators, channels last, in doubles, which hold integers exactly."""
    if is_hybrid(op):
        sums = hybrid.accumulate(op, multiply, x, weights)
    else:
        x_zero, weight_zero = zero_points(op)
        sums = multiply(x.astype(np.float64) - x_zero, weights.astype(np.float64) - weight_zero)
        sums = sums if x.dtype.kind == "f" else sums.astype(np.int64)
    sums = sums if bias is None else sums + bias.ravel()
    if x.dtype.kind != "f":
        return sums if op.output.dtype == np.int32 else requantize(op, sums)
    free = _free_activation(op)
    return free[0](sums) if free else q.activate(op, sums)


def lowered(op: Operator, ctx: Lowering, product: Product, bias: Value | None = None, groups: int = 1) -> Value:
    """The layer's results. A hybrid layer quantises each of `groups` slices of a sample on its own."""
    x_zero, weight_zero = zero_points(op)
    product = replace(product, input_zero=x_zero, weight_zero=weight_zero)
    halves = (narrow := op.inputs[1].narrow) and narrow.dtype == np.float16 and product.kind is Convolution
    if halves and (data := data_of(product.weights)) is not None:  # the operator has rearranged them in float32
        product = replace(product, weights=floats(constant(data, np.float16)))
    bias = bias and arranged(ctx, bias, (product.channels,))
    sums: Value | None = matrix_vector(op, ctx, product)
    if sums or is_hybrid(op):
        sums = sums or hybrid.accumulated(op, ctx, product, product.x.shape[0] * groups)
        sums = apply("x0 + x1", np.float32, sums, bias, on_vectors=True) if bias else sums
    else:
        sums = product.wide_sums(ctx, bias) if product.x.dtype == np.int16 else product.sums(ctx, bias)
    if sums.dtype.kind != "f":
        return sums if op.output.dtype == np.int32 else requantized(op, sums)
    free = _free_activation(op)
    return apply(free[1], np.float32, sums) if free else q.activated(op, sums)
