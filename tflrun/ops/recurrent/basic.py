"""LSTM's basic kernel: one step with one matrix. Its outputs are the two new states, the joined input and the gates."""

from typing import Any

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply
from tflrun.ops import quantized as q
from tflrun.ops.recurrent import dense, fixed, sigmoids
from tflrun.ops.recurrent.layer import expect
from tflrun.ops.recurrent.sigmoids import look_up
from tflrun.ops.registry import Lowering

_ZERO = 128  # of all uint8 activations, whatever the file says


def refuses(op: Operator) -> str | None:
    return "the basic kernel in int8" if op.inputs[0].dtype == np.int8 else None


def _with_states(results: list[Any]) -> list[Any]:
    return results + results[:2]


def _multiplier(op: Operator) -> tuple[int, int, int]:
    """The gates' multiplier and shifts. Unlike in `fixed_point.rescale`, the right shift rounds ties upwards."""
    m, e = map(int, fixed.multiplier(4096 * op.inputs[3].scale))
    return m, max(e, 0), max(-e, 0)


def infer(op: Operator) -> list[Shape]:
    require(len(op.operands) == len(op.inputs) == 5, f"the basic kernel takes 5 inputs, not {len(op.inputs)}")
    x, hidden, weights, bias, cell = op.inputs
    require(x.rank == hidden.rank == 2 and weights.size, "its input and its states must be matrices with columns")
    (batch, depth), cells, integer = x.shape, hidden.shape[1], x.dtype == np.uint8
    wide = np.int16 if integer else np.float32
    expect(hidden, x.dtype, batch, cells)
    expect(weights, x.dtype, 4 * cells, depth + cells)
    expect(bias, np.int32 if integer else np.float32, 4 * cells)
    expect(cell, wide, batch, cells)
    dtypes = [x.dtype, cell.dtype] * 2
    require([y.dtype for y in op.outputs] == _with_states(dtypes), f"its outputs must be {', '.join(map(str, dtypes))}")
    if integer:
        q.check_scales(weights, bias)
        require(fixed.fraction_bits(op.outputs[1]) == 11, "the cell state's scale must be 2**-11")
        _multiplier(op)
    return _with_states([hidden.shape, cell.shape, (batch, depth + cells), (batch, 4 * cells)])


def reference(
    op: Operator, x: np.ndarray, hidden: np.ndarray, weights: np.ndarray, bias: np.ndarray, cell: np.ndarray
) -> list[np.ndarray]:
    both = np.concatenate([x, hidden], axis=1)
    if x.dtype == np.float32:
        gates = (both.astype(np.float64) @ weights.T + bias).astype(np.float32)
        admitted, _, forget, output = np.split(sigmoids.logistic(gates), 4, axis=1)
        cell = admitted * np.tanh(np.split(gates, 4, axis=1)[1]) + forget * cell
        return _with_states([output * np.tanh(cell), cell, both, gates])
    sums = (both.astype(np.int64) - _ZERO) @ q.centred(weights, op.inputs[2]).T + bias
    (m, left, right), tanh = _multiplier(op), sigmoids.tanh_table(12)
    gates = fixed_point.saturate((fixed_point.rescale(sums, m, left) + (1 << right >> 1)) >> right, np.int16)
    admitted, _, forget, output = np.split(look_up(sigmoids.logistic_table(), gates), 4, axis=1)
    added = fixed_point.shift_round(fixed_point.high_mul(admitted, look_up(tanh, np.split(gates, 4, axis=1)[1]), 15), 4)
    cell = fixed_point.saturate(added + fixed_point.high_mul(forget, cell, 15), np.int16)
    emitted = fixed_point.high_mul(output, look_up(tanh, fixed_point.saturate(2 * cell.astype(np.int64), np.int16)), 15)
    return _with_states(
        [fixed_point.saturate(fixed_point.shift_round(emitted, 8) + _ZERO, np.uint8), cell, both, gates]
    )


def _gated(gate: str, x: str) -> str:
    return f"((sigmoid[(ushort){gate}] * {x} + (1 << 14)) >> 15)"


def lower(
    op: Operator, ctx: Lowering, x: Value, hidden: Value, weights: Value, bias: Value, cell: Value
) -> list[Value]:
    both, cells = ctx.concatenate([x, hidden], 1), cell.columns
    tables: dict[str, Any] = {}
    if x.dtype == np.float32:
        gates = ctx.store(dense.sums(both, weights, bias))
        update, emit = "tanh(x1) / (1 + exp(-x0)) + x3 / (1 + exp(-x2))", "tanh(x1) / (1 + exp(-x0))"
    else:
        sums = dense.sums(both, weights, bias, _ZERO, op.inputs[2].zero_point)
        m, left, right = map(np.int32, _multiplier(op))
        scaled = "convert_short_sat((rescale(x0, m, left) + (1l << right >> 1)) >> right)"
        gates = ctx.store(apply(scaled, np.int16, sums, cost=10, m=m, left=left, right=right))
        tables = {"sigmoid": sigmoids.logistic_table(), "squash": sigmoids.tanh_table(12)}
        update = f"convert_short_sat(shift_round({_gated('x0', 'squash[(ushort)x1]')}, 4) + {_gated('x2', 'x3')})"
        emit = f"convert_uchar_sat(shift_round({_gated('x0', 'squash[(ushort)add_sat(x1, x1)]')}, 8) + {_ZERO})"
    admitted, candidate, forget, output = (gates.slice(1, i * cells, cells) for i in range(4))
    cell = ctx.store(apply(update, cell.dtype, admitted, candidate, forget, cell, cost=40, **tables))
    hidden = ctx.store(apply(emit, x.dtype, output, cell, cost=30, **tables))
    return _with_states([hidden, cell, both, gates])
