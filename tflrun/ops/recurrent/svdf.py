"""SVDF: filters over the features feed a short memory, and filters over time read it."""

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant
from tflrun.ops import quantized as q
from tflrun.ops.recurrent import dense, fixed
from tflrun.ops.recurrent.floats import ACTIVATIONS
from tflrun.ops.recurrent.layer import expect, expect_state, expect_weights, needed
from tflrun.ops.reduce.axes import reduce_axis
from tflrun.ops.registry import FLOAT, Lowering, declared_types, define


@np.errstate(all="ignore")
def _multipliers(op: Operator) -> list[tuple[np.ndarray, np.ndarray]]:
    """Into the memory, and out of it."""
    x, features, times, state, y = (np.float32(operand.scale) for operand in (*op.inputs[:3], op.inputs[-1], op.output))
    return [fixed.multiplier(x * features / state), fixed.multiplier(state * times / y)]


def _infer(op: Operator) -> list[Shape]:
    (x, features, times), state, rank = op.inputs[:3], needed(op, 4), op.options.get("rank", 0)
    require(x.rank == features.rank == times.rank == 2, "its input and its weights must be matrices")
    (batch, depth), filters, memory, integer = x.shape, features.shape[0], times.shape[1], x.dtype == np.int8
    require(rank > 0 and filters % rank == 0, f"the rank {rank} does not divide the {filters} filters")
    require(op.output.dtype == x.dtype, f"its input is {x.dtype.name}, but its output {op.output.dtype.name}")
    stored = features.dtype if q.is_byte(features) and not integer else x.dtype
    expect_weights(features, stored, filters, depth)
    expect_weights(times, np.int16 if integer else stored, filters, memory)
    expect(op.optional(3), np.int32 if integer else np.float32, filters // rank)
    expect_state(state, np.int16 if integer else np.float32, batch, filters * memory)
    if integer:
        require(op.activation == "RELU", f"in integers its activation must be RELU, not {op.activation}")
        q.check_scales(x, state, op.output)
        _multipliers(op)
    return [(batch, filters // rank), state.shape]


def _reference(
    op: Operator, x: np.ndarray, features: np.ndarray, times: np.ndarray, bias: np.ndarray | None, state: np.ndarray
) -> list[np.ndarray]:
    integer = x.dtype == np.int8
    if integer:
        inward, outward = _multipliers(op)
        newest = fixed_point.saturate(
            fixed_point.rescale(fixed.product(x, op.inputs[0].zero_point, op.inputs[1]), *inward), np.int16
        )
    else:
        newest = dense.product(op, x, op.inputs[1], {op.inputs[1]: features})
        times = dense.dequantized(op.inputs[2]) if q.is_byte(op.inputs[2]) else times
    state = np.concatenate([state.reshape(len(x), *times.shape)[..., 1:], newest[..., None]], axis=2)
    terms = state * times.astype(np.int64 if integer else np.float64)
    sums = terms.reshape(*op.output.shape, -1).sum(axis=2) + (0 if bias is None else bias)
    if integer:  # LiteRT asks for RELU, but leaves it to the output's range
        return [fixed_point.saturate(fixed_point.rescale(sums, *outward) + op.output.zero_point, np.int8), state]
    return [ACTIVATIONS[op.activation][0](sums.astype(np.float32)), state]


def _lower(
    op: Operator, ctx: Lowering, x: Value, features: Value, times: Value, bias: Value | None, state: Value
) -> list[Value]:
    integer, (filters, memory) = x.dtype == np.int8, times.shape
    if integer:
        inward, outward = _multipliers(op)
        newest = fixed.shortened(dense.sums(x, features, input_zero=op.inputs[0].zero_point), *inward)
    else:
        newest = dense.added_products(op, ctx, None, x, op.inputs[1:2], {op.inputs[1]: features})
        times = constant(dense.dequantized(op.inputs[2])) if q.is_byte(op.inputs[2]) else times
    rows, dtype = x.shape[0] * filters, np.int32 if integer else np.float32
    older = state.reshape((rows, memory)).slice(1, 1, memory - 1)
    state = ctx.concatenate([older, newest.reshape((rows, 1))], 1).reshape((x.shape[0], filters, memory))
    terms = apply("x0 * x1", dtype, state, times).reshape((op.output.size, state.size // op.output.size, 1))
    sums = reduce_axis(ctx, terms, "a + b", 0).reshape(op.output.shape)
    sums = sums if bias is None else apply("x0 + x1", dtype, sums, bias)
    if integer:
        zero = np.int32(op.output.zero_point)
        return [apply("convert_char_sat(add_sat(x0, zero))", np.int8, q.rescaled(sums, *outward), zero=zero), state]
    return [apply(ACTIVATIONS[op.activation][1], np.float32, sums, cost=8), state]


def _refuses(op: Operator) -> str | None:
    return "an int8 memory" if op.inputs[0].dtype == op.inputs[2].dtype == np.int8 else None


define(
    "SVDF",
    (*FLOAT, "int8"),
    _infer,
    _reference,
    _lower,
    inputs=(3, 5),
    state=(4,),
    result_type=declared_types,
    refuses=_refuses,
)
