"""The LSTM cell in integers, with int8 activations and int16 gates: in NumPy, and as the parts of a recurrence."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tflrun.core import fixed_point
from tflrun.core.ir import Operand
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant
from tflrun.kernels.rnn.sequence import Cell
from tflrun.ops import quantized as q
from tflrun.ops.recurrent import dense, sigmoids
from tflrun.ops.recurrent.dense import Arrays, Values
from tflrun.ops.recurrent.layer import CANDIDATE, FORGET, INPUT, OUTPUT, Layer
from tflrun.ops.recurrent.sigmoids import look_up
from tflrun.ops.registry import Lowering


def fraction_bits(state: Operand) -> int:
    q.check_scales(state)
    bits = round(-math.log2(state.scale))
    fits = abs(bits + math.log2(state.scale)) < 1e-3 and 9 <= bits <= 15
    require(fits, f"the cell state's scale {state.scale} must be a power of two from 2**-15 to 2**-9")
    return bits


def multiplier(ratio: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """LiteRT keeps the ratios of these operators in float32."""
    require(np.max(ratio) < 2.0**30, f"its scales have the ratio {np.max(ratio):.3g}, which is too large")
    return fixed_point.multiplier(np.asarray(ratio, np.float32))


@np.errstate(all="ignore")
def numbers(layer: Layer) -> dict[str, Any]:
    """What follows from the scales, by the names that `kernels/rnn/fixed.cl` has for it."""
    op, (hidden, state) = layer.op, layer.states
    require(len(op.intermediates) == 5, f"it has {len(op.intermediates)} intermediate tensors instead of 5")
    inner, emitted = [op.intermediates[i] for i in (3, 1, 2, 0)][: len(layer.gates)], op.intermediates[4]
    q.check_scales(layer.x, hidden, op.output)
    for operand in (emitted, *inner * layer.normalized):
        require(0 < operand.scale < math.inf, f"the intermediate tensor '{operand.name}' must have one positive scale")
    require(-128 <= emitted.zero_point <= 127, f"tensor '{emitted.name}' has a zero point outside int8")

    def scales(field: str) -> np.ndarray:
        return np.array([x.scale if (x := getattr(gate, field)) else 0 for gate in layer.gates], np.float32)

    def clip(option: str, operand: Operand) -> int:
        return int(
            fixed_point.saturate(np.float32(op.options.get(option, 0)) / np.float32(operand.scale), operand.dtype)
        )

    bits = fraction_bits(state)
    units = np.array([operand.scale if layer.normalized else 2**-12 for operand in inner], np.float32)
    found: dict[str, Any] = {"CELL_SHIFT": 30 - bits, "HIDDEN_ZERO": hidden.zero_point}
    found |= {"EMITTED_ZERO": emitted.zero_point, "CELL_CLIP": clip("cell_clip", state)}
    ratios = {
        "INPUT": scales("weights") * layer.x.scale / units,
        "RECURRENT": scales("recurrent") * hidden.scale / units,
        "EMITTED": np.array(2.0**-30 / emitted.scale),
    }
    if layer.peeps:
        ratios["PEEPHOLE"] = scales("peephole") * 2.0**-bits / units
    if layer.normalized:
        ratios["NORM"] = scales("norm") * 2.0**12
        found["LEAST_VARIANCE"] = np.clip(10000 * scales("norm"), 1, 2**30).astype(np.int32)
    if layer.projection:
        ratios["PROJECTION"] = np.float32(layer.projection.scale) * np.array(emitted.scale, np.float32) / hidden.scale
        found["EMITTED_ZERO"] *= -1  # as in LiteRT; it shows only where values saturate
        found["PROJECTION_CLIP"] = clip("proj_clip", op.output)
    for name, ratio in ratios.items():
        found[f"{name}_M"], found[f"{name}_E"] = multiplier(ratio)
    return found


def _peepholes(layer: Layer) -> np.ndarray:
    """[sequences, gates, cells]. LiteRT takes the weights, and each row of the gates, to be as long as the output."""
    sequences, _, count, cells, outputs = layer.sizes
    together = sequences if layer.time_major else 1
    found = np.zeros((count, sequences // together, together * cells), np.int16)
    for row, gate in zip(found, layer.gates):
        if gate.peephole:
            row[:, : together * outputs] = np.tile(gate.peephole.value[:outputs], together)
    return found.reshape(count, sequences, cells).swapaxes(0, 1)


def _standardized(x: np.ndarray, least_variance: int) -> np.ndarray:
    """Layer normalisation, with 10 fractional bits."""
    count = x.shape[1]
    mean = np.trunc(x.sum(axis=1, keepdims=True) * 1024 / count).astype(np.int64)
    variance = ((x * x).sum(axis=1, keepdims=True) * (2**20 // count) - mean * mean) >> 20
    return fixed_point.rescale(
        1024 * x - mean, *fixed_point.inverse_root(np.where(variance < 1, least_variance, variance))
    )


def _short(x: np.ndarray, limit: int = 0) -> np.ndarray:
    return np.clip(x, -limit or -32768, limit or 32767)


def _char(x: np.ndarray, limit: int = 0) -> np.ndarray:
    return np.clip(x, -limit or -128, limit or 127)


def product(x: np.ndarray, zero: int, weights: Operand) -> np.ndarray:
    """Doubles hold the sums of 8-bit products exactly."""
    return ((x.reshape(-1, weights.shape[1]).astype(np.float64) - zero) @ weights.value.T).astype(np.int64)


def run(layer: Layer, arrays: Arrays) -> list[np.ndarray]:
    """The outputs and the new states."""
    n, peepholes, logistic = numbers(layer), _peepholes(layer) if layer.peeps else None, sigmoids.logistic_table()
    hidden, cell = (arrays[state].reshape(layer.sizes.sequences, -1).astype(np.int64) for state in layer.states)

    def scaled(x: np.ndarray, name: str, place: int | tuple[()] = ()) -> np.ndarray:
        return fixed_point.rescale(x, n[f"{name}_M"][place], n[f"{name}_E"][place])

    shares = []
    for place, gate in enumerate(layer.gates):
        share = product(arrays[layer.x], layer.x.zero_point, gate.weights) + (0 if gate.norm else arrays[gate.bias])
        shares.append(layer.by_time(_short(scaled(share, "INPUT", place))))

    def total(place: int) -> np.ndarray:
        gate = layer.gates[place]
        x = _short(shares[place][time] + scaled(product(hidden, n["HIDDEN_ZERO"], gate.recurrent), "RECURRENT", place))
        if peepholes is not None:
            x = _short(x + scaled(peepholes[:, place] * cell, "PEEPHOLE", place))
        if not gate.norm:
            return x
        weighted = _standardized(x, n["LEAST_VARIANCE"][place]) * arrays[gate.norm] + arrays[gate.bias]
        return _short(scaled(fixed_point.shift_round(weighted.astype(np.int32), 10), "NORM", place))

    outputs = np.empty(layer.shape, np.int8)
    for time in layer.times:
        forget, candidate = look_up(logistic, total(FORGET)), look_up(sigmoids.tanh_table(12), total(CANDIDATE))
        admitted = look_up(logistic, total(INPUT)) if len(layer.gates) > INPUT else 32767 - forget
        cell = fixed_point.shift_round(forget * cell, 15) + fixed_point.shift_round(
            admitted * candidate, n["CELL_SHIFT"]
        )
        cell = _short(cell, n["CELL_CLIP"])
        emitted = look_up(logistic, total(OUTPUT)) * look_up(sigmoids.tanh_table(30 - n["CELL_SHIFT"]), cell)
        hidden = _char(scaled(emitted, "EMITTED") + n["EMITTED_ZERO"])
        if layer.projection:
            bias = arrays[layer.projection_bias] if layer.projection_bias else 0
            projected = scaled(product(hidden, n["EMITTED_ZERO"], layer.projection) + bias, "PROJECTION")
            hidden = _char(projected + n["HIDDEN_ZERO"], n["PROJECTION_CLIP"])
        layer.by_time(outputs)[time] = hidden
    return [outputs, hidden, cell]


def shortened(x: Value, m: np.ndarray, e: np.ndarray) -> Value:
    """Rescaled, and saturated to int16."""
    return apply("convert_short_sat(x0)", np.int16, q.rescaled(x, m, e))


def cell(layer: Layer, ctx: Lowering, values: Values) -> Cell:
    gates, (sequences, _, count, cells, outputs), n = layer.gates, layer.sizes, numbers(layer)
    weights = constant(dense.signed([gate.weights for gate in gates]))
    biases = dense.joined(ctx, [values[gate.bias] for gate in gates])
    sums = dense.sums(values[layer.x], weights, None if layer.normalized else biases, layer.x.zero_point)
    parts: dict[str, Value] = {
        "shares": ctx.store(shortened(sums, *(np.repeat(n.pop(name), cells) for name in ("INPUT_M", "INPUT_E")))),
        "recurrent": constant(dense.signed([gate.recurrent for gate in gates])),
        "logistic": sigmoids.logistic_table(),
        "gate_tanh": sigmoids.tanh_table(12),
        "cell_tanh": sigmoids.tanh_table(30 - n["CELL_SHIFT"]),
    }
    if layer.peeps:
        parts["peepholes"] = constant(_peepholes(layer).reshape(sequences, -1))
    if layer.normalized:
        parts["norms"] = constant([gate.norm.value for gate in gates if gate.norm])
        parts["biases"] = biases.reshape((count, cells))
    if layer.projection:
        parts["projection"] = values[layer.projection]
        bias = layer.projection_bias
        parts["projection_bias"] = values[bias] if bias else constant(np.zeros(outputs, np.int32))
    return Cell(parts, n, {})
