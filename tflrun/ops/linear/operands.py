"""The types and the quantisation that layers with weights accept for their operands."""

import numpy as np

from tflrun.core.ir import Operand, Operator
from tflrun.errors import require
from tflrun.kernels.expr import Value
from tflrun.ops import quantized as q
from tflrun.ops.registry import BYTES, FLOAT

TYPES = (*FLOAT, *BYTES, "int16")
_BIASES = {"float32": FLOAT, "uint8": ("int32",), "int8": ("int32",), "int16": ("int32", "int64")}
_FORMS = {  # the types of input, weights and output: those of all layers, then those of some
    None: {(name,) * 3 for name in (*FLOAT, *BYTES)} | {("float32", "int8", "float32"), ("int16", "int8", "int16")},
    "CONV_2D": {("float32", "uint8", "float32")},
    "FULLY_CONNECTED": {("float32", "uint8", "float32"), ("uint8", "uint8", "int16"), ("int16",) * 3},
    "BATCH_MATMUL": {("int8", "int8", "int32"), ("int16",) * 3},
}
MATRIX_PRODUCTS = ("FULLY_CONNECTED", "BATCH_MATMUL")


def is_hybrid(op: Operator) -> bool:
    return op.output.dtype.kind == "f" and op.inputs[1].dtype.kind != "f"


def block_size(weights: Operand) -> int:
    return weights.quantization.block_size if weights.quantization else 0


def stored_scales(weights: Operand) -> np.ndarray:
    """The weights' scales in the file's type, which for blocks is usually float16."""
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
    activation = op.activation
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
        require(
            scale_ratios(op).max() < 2**13, "the scale of its output is too small for those of its input and weights"
        )


def zero_points(op: Operator) -> tuple[int, int]:
    """Those of the input and the weights. LiteRT's convolutions take that of int8 weights to be 0."""
    x, weights = op.inputs[:2]
    if x.dtype.kind == "f" or op.output.dtype == np.int32:
        return 0, 0
    return x.zero_point, weights.zero_point if x.dtype == np.uint8 or op.name in MATRIX_PRODUCTS else 0


def scale_ratios(op: Operator) -> np.ndarray:
    """The requantisation factors. BATCH_MATMUL reads the per-tensor scale, which is 0 for per-channel weights."""
    x, weights = op.inputs[:2]
    scales = np.array([weights.scale]) if op.name == "BATCH_MATMUL" else scales_of(weights)
    return x.scale * scales.astype(np.float64) / op.output.scale


def per_column(factors: np.ndarray, sums: Value) -> np.ndarray:
    """A factor for each column of `sums`, which may hold the channels several times: for each phase or matrix."""
    return np.resize(factors, sums.columns) if factors.size > 1 else factors
