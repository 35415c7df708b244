"""What all layers with weights share: the types that they take, and how sums of products become results."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operand, Operator
from tflrun.errors import require
from tflrun.kernels.elementwise.narrow import Dequantized, floats
from tflrun.kernels.expr import Value, apply, constant, data_of
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.ops import quantized as q
from tflrun.ops.linear import hybrid
from tflrun.ops.linear.product import Product, arranged
from tflrun.ops.registry import BYTES, FLOAT, Lowering

TYPES = (*FLOAT, *BYTES, "int16")
_BIASES = {"float32": FLOAT, "uint8": ("int32",), "int8": ("int32",), "int16": ("int32", "int64")}
_FORMS = {  # the types of input, weights and output: those of all layers, then those of some
    None: {(name,) * 3 for name in (*FLOAT, *BYTES)} | {("float32", "int8", "float32"), ("int16", "int8", "int16")},
    "CONV_2D": {("float32", "uint8", "float32")},
    "FULLY_CONNECTED": {("float32", "uint8", "float32"), ("uint8", "uint8", "int16"), ("int16",) * 3},
    "BATCH_MATMUL": {("int8", "int8", "int32"), ("int16",) * 3},
}
_MATRICES = ("FULLY_CONNECTED", "BATCH_MATMUL")
_INT32 = 2  # in the schema's TensorType


def is_hybrid(op: Operator) -> bool:
    return op.output.dtype.kind == "f" and op.inputs[1].dtype.kind != "f"


def block_size(weights: Operand) -> int:
    return weights.quantization.block_size if weights.quantization else 0


def stored_scales(weights: Operand) -> np.ndarray:
    """In the file's type, which for blocks is usually float16."""
    assert weights.quantization is not None
    return weights.quantization.scales


def scales_of(weights: Operand) -> np.ndarray:
    return stored_scales(weights).astype(np.float32, copy=False)


def refuses_types(op: Operator) -> str | None:
    (x, weights, y), bias = (item.dtype.name for item in (*op.inputs[:2], op.output)), op.optional(2)
    if op.options.get("quant_spec"):
        return "a quant_spec"
    if (x, weights, y) not in _FORMS[None] | _FORMS.get(op.name, set()):
        return f"{x} input with {op.inputs[1].packed or weights} weights and {y} output"
    if bias is not None and bias.dtype.name not in _BIASES[x]:
        return f"{x} input with a {bias.dtype.name} bias"
    if block_size(op.inputs[1]) and (op.name, x, weights) != ("FULLY_CONNECTED", "float32", "int8"):
        return f"{x} input with blockwise weights"
    return None


def check_blocks(weights: Operand) -> None:
    assert weights.quantization is not None
    require(np.isfinite(scales_of(weights)).all(), f"tensor '{weights.name}' has a scale that is not finite")
    require(not weights.quantization.zero_points.any(), f"the blocks of tensor '{weights.name}' have zero points")


def check_channels(op: Operator, channels: int) -> None:
    x, weights, bias = op.inputs[0], op.inputs[1], op.optional(2)
    require(
        bias is None or bias.size == channels, f"the bias {bias and list(bias.shape)} must have {channels} elements"
    )
    activation = op.options.get("fused_activation_function", "NONE")
    clamps = op.name != "FULLY_CONNECTED" or is_hybrid(op) or activation in ("NONE", *q.RANGES)
    require(clamps, f"only a dynamic-range layer can have the activation {activation}")
    if block_size(weights):
        check_blocks(weights)
    elif weights.dtype.kind != "f" and op.output.dtype != np.int32:
        q.check_scales(weights, per_channel=True, pruned=True)
        count = len(scales_of(weights))
        require(count in (1, channels), f"the weights have {count} scales for {channels} channels")
        if not is_hybrid(op):
            q.check_scales(x, op.output)
    if x.dtype == np.int16:
        require(x.zero_point == op.output.zero_point == 0, "its int16 input and output must have the zero point 0")
        require(_ratios(op).max() < 2**13, "the scale of its output is too small for those of its input and weights")


def zero_points(op: Operator) -> tuple[int, int]:
    """LiteRT's convolutions take the zero point of int8 weights to be 0, whatever the file says."""
    x, weights = op.inputs[:2]
    if x.dtype.kind == "f" or op.output.dtype == np.int32:
        return 0, 0
    return x.zero_point, weights.zero_point if x.dtype == np.uint8 or op.name in _MATRICES else 0


def _ratios(op: Operator) -> np.ndarray:
    """BATCH_MATMUL reads the scale of the whole tensor, which is 0 if it has one for each channel."""
    x, weights = op.inputs[:2]
    scales = np.array([weights.scale]) if op.name == "BATCH_MATMUL" else scales_of(weights)
    return x.scale * scales.astype(np.float64) / op.output.scale


def _wide(op: Operator) -> bool:
    """Whether LiteRT sums in 64 bits."""
    bias = op.optional(2)
    narrow = bias.dtype == np.int32 if bias else op.options.get("quantized_bias_type") == _INT32
    return op.inputs[0].dtype == np.int16 and (op.inputs[1].dtype == np.int16 or not narrow)


def _in_doubles(op: Operator) -> bool:
    """Whether LiteRT scales the sums by a double, and not in fixed point."""
    weights = op.inputs[1]
    special = weights.sparsity or weights.dtype == np.int16 or op.options.get("weights_format")
    return op.name == "FULLY_CONNECTED" and not special


def _short_multiplier(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """64-bit sums get a factor of 15 bits, and one rounding shift."""
    m, e = fixed_point.multiplier(ratios)
    return np.minimum((m.astype(np.int64) + (1 << 15)) >> 16, 0x7FFF), 15 - e.astype(np.int64)


def _requantize(op: Operator, sums: np.ndarray) -> np.ndarray:
    ratios, sums = _ratios(op), sums if _wide(op) else sums.astype(np.int32)
    if _in_doubles(op):
        return q.activate(op, fixed_point.round_away(sums * ratios) + op.output.zero_point)
    if not _wide(op):
        return q.requantize(op, sums, *fixed_point.multiplier(ratios))
    m, shift = _short_multiplier(ratios)
    return q.activate(op, ((sums * m + (1 << (shift - 1))) >> shift).astype(np.int32))


def _rescaled_in_doubles(sums: Value, ratios: np.ndarray) -> Value:
    fractions, exponents = np.frexp(ratios)
    m, e = constant(fractions * 2.0**64, np.uint64), constant(exponents, np.int32)
    if sums.dtype == np.int32:
        return apply("rescale_double(x0, x1, x2)", np.int32, sums, m, e, cost=30)
    zeros = "(int)clz(abs(x0))"
    product, shift = f"(mul_hi(abs(x0) << {zeros}, x1) >> 1)", f"({zeros} - x2 - 2)"
    halves = f"({product} + ({product} >> 62 ? 512 : 256)) >> MAX({shift}, 0)"  # rounded to 53 bits first
    rounded = f"({shift} > 63 ? 0 : (int)min((({halves}) + 1) >> 1, 1ul << 30))"
    return apply(f"(x0 < 0 ? -1 : 1) * {rounded}", np.int32, sums, m, e, cost=35)


def _requantized(op: Operator, sums: Value) -> Value:
    ratios = _along(_ratios(op), sums)
    if sums.dtype == np.int64 and not _wide(op):
        sums = apply("(int)x0", np.int32, sums, cost=0)
    if _in_doubles(op):
        return q.offset(op, _rescaled_in_doubles(sums, ratios))
    if not _wide(op):
        return q.requantized(op, sums, *fixed_point.multiplier(ratios))
    m, shift = (constant(part, np.int32) for part in _short_multiplier(ratios))
    return q.offset(op, apply("(int)((x0 * x1 + (1L << (x2 - 1))) >> x2)", np.int32, sums, m, shift, cost=10))


def _along(factors: np.ndarray, sums: Value) -> np.ndarray:
    """Sums may hold the channels several times in a row: for each phase or matrix."""
    return np.resize(factors, sums.columns) if factors.size > 1 else factors


def _asymmetric(op: Operator) -> bool:
    x, weights = op.inputs[:2]
    if op.name in _MATRICES:
        return bool(block_size(weights) or op.options.get("asymmetric_quantize_inputs"))
    return bool(op.name != "CONV_2D" or np.ptp(scales_of(weights)) or x.shape[3] != weights.shape[3])


def channel_first(op: Operator) -> bool:
    """Whether the sums meet the two scales one after the other, and not their product."""
    return op.name == "CONV_2D" and _asymmetric(op)


def _hybrid(
    op: Operator, multiply: Callable[[np.ndarray, np.ndarray], np.ndarray], x: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    leading = x.shape[:-1] if op.name in _MATRICES else x.shape[:1]
    whole, steps = hybrid.quantize(x.reshape(np.prod(leading), -1), _asymmetric(op))
    steps, scales = steps.reshape(leading + (1,) * (x.ndim - len(leading))), scales_of(op.inputs[1])
    weights = weights.view(np.int8).astype(np.float64)
    if block := block_size(op.inputs[1]):
        weights, scales = weights * scales.repeat(block).reshape(weights.shape), np.ones(1, np.float32)
    sums = multiply(whole.reshape(x.shape).astype(np.float64), weights).astype(np.float32)
    return sums * scales * steps if channel_first(op) else sums * (scales * steps)


def _lower_hybrid(op: Operator, ctx: Lowering, product: Product, samples: int) -> Value:
    ranges, scales = hybrid.Ranges.of(ctx, product.x, samples, _asymmetric(op)), scales_of(op.inputs[1])
    weights, data = product.weights, data_of(product.weights)
    if weights.dtype == np.uint8:
        weights = apply("as_char(x0)", np.int8, weights) if data is None else constant(data.view(np.int8))
    if block := block_size(op.inputs[1]):
        blocks = weights.reshape((len(scales), block))
        weights = Dequantized.of(blocks, stored_scales(op.inputs[1]).reshape(-1, 1), np.zeros(1)).reshape(weights.shape)
        x = ctx.store(apply("x0", np.float32, ranges.quantized(product.x, centred=True)))
        sums, scales = replace(product, x=x, weights=weights).sums(ctx), np.ones(1, np.float32)
    elif ranges.asymmetric and product.kind is Convolution:
        product = replace(product, weights=weights).padded()
        sums = replace(product, x=ctx.store(ranges.quantized(product.x))).sums(ctx)
        sums = apply("x0 - x1 * x2", np.int32, sums, ranges.zero_points(sums), product.totals(ctx))
    else:
        x = ctx.store(ranges.quantized(product.x, centred=ranges.asymmetric))
        sums = replace(product, x=x, weights=weights).sums(ctx)
    expression = "(float)x0 * x1 * x2" if channel_first(op) else "(float)x0 * (x1 * x2)"
    return apply(expression, np.float32, sums, constant(_along(scales, sums)), ranges.scales(sums))


def _free_activation(op: Operator) -> tuple[Callable[[np.ndarray], np.ndarray], str] | None:
    """LiteRT's hybrid matrix products keep infinities, and know more activations than a clamp."""
    if not (op.name in _MATRICES and (is_hybrid(op) or op.name == "BATCH_MATMUL")):
        return None
    functions: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
        "NONE": (np.asarray, "x0"),
        "TANH": (np.tanh, "tanh(x0)"),
        "SIGN_BIT": (np.signbit, "signbit(x0)"),
        "RELU": (lambda x: np.fmax(x, 0), "x0 > 0 ? x0 : 0"),
    }
    return functions.get(op.options.get("fused_activation_function", "NONE"))


def evaluate(
    op: Operator,
    multiply: Callable[[np.ndarray, np.ndarray], np.ndarray],
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray | None = None,
) -> np.ndarray:
    """`multiply` gives the sums with the channels last. It works in doubles, which hold integer sums exactly."""
    if is_hybrid(op):
        sums = _hybrid(op, multiply, x, weights)
    else:
        x_zero, weight_zero = zero_points(op)
        sums = multiply(x.astype(np.float64) - x_zero, weights.astype(np.float64) - weight_zero)
        sums = sums if x.dtype.kind == "f" else sums.astype(np.int64)
    sums = sums if bias is None else sums + bias.ravel()
    if x.dtype.kind != "f":
        return sums if op.output.dtype == np.int32 else _requantize(op, sums)
    free = _free_activation(op)
    return free[0](sums) if free else q.activate(op, sums)


def lowered(op: Operator, ctx: Lowering, product: Product, bias: Value | None = None, groups: int = 1) -> Value:
    """The layer's results. A hybrid layer quantises each of `groups` parts of a sample on its own."""
    x_zero, weight_zero = zero_points(op)
    product = replace(product, input_zero=x_zero, weight_zero=weight_zero)
    halves = (narrow := op.inputs[1].narrow) and narrow.dtype == np.float16 and product.kind is Convolution
    if halves and (data := data_of(product.weights)) is not None:  # the operator has rearranged them in float32
        product = replace(product, weights=floats(constant(data, np.float16)))
    bias = bias and arranged(ctx, bias, (product.channels,))
    if is_hybrid(op):
        sums = _lower_hybrid(op, ctx, product, product.x.shape[0] * groups)
        sums = apply("x0 + x1", np.float32, sums, bias, on_vectors=True) if bias else sums
    else:
        sums = product.wide_sums(ctx, bias) if product.x.dtype == np.int16 else product.sums(ctx, bias)
    if sums.dtype.kind != "f":
        return sums if op.output.dtype == np.int32 else _requantized(op, sums)
    free = _free_activation(op)
    return apply(free[1], np.float32, sums) if free else q.activated(op, sums)
