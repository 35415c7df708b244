"""LSTM and RNN cells in floats, whose weights may be bytes: in NumPy, and as the parts of a recurrence."""

from collections.abc import Callable

import numpy as np

from tflrun.core.ir import Operand
from tflrun.kernels.expr import Value, constant
from tflrun.kernels.rnn.sequence import Cell
from tflrun.ops import quantized as q
from tflrun.ops.recurrent import dense, sigmoids
from tflrun.ops.recurrent.dense import Arrays, Values
from tflrun.ops.recurrent.layer import CANDIDATE, FORGET, INPUT, OUTPUT, Layer
from tflrun.ops.registry import Lowering


def _between(low: float, high: float) -> tuple[Callable[[np.ndarray], np.ndarray], str]:
    """A clamp in which NaN becomes the lower bound."""
    above = f"MAX({low}f, x0)"
    return lambda x: np.fmin(np.fmax(x, low), high), above if high == np.inf else f"MIN({above}, {high}f)"


ACTIVATIONS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
    "NONE": (lambda x: x, "x0"),
    "TANH": (sigmoids.tanh, "tanh(x0)"),
    "SIGN_BIT": (lambda x: np.signbit(x).astype(np.float32), "(float)(as_uint(x0) >> 31)"),
    **{name: _between(*limits) for name, limits in q.RANGES.items()},
}


def _clipped(x: np.ndarray, limit: float) -> np.ndarray:
    return np.fmax(np.fmin(x, limit), -limit) if limit > 0 else x


def _standardized(x: np.ndarray) -> np.ndarray:
    """Layer normalisation. Its sums run from left to right, as LiteRT's do."""
    count = x.shape[1]
    centred = x - np.cumsum(x, axis=1)[:, -1:] / count
    return centred * (1 / np.sqrt(np.cumsum(centred * centred, axis=1)[:, -1:] / count + 1e-8))


def run(layer: Layer, arrays: Arrays) -> list[np.ndarray]:
    """The outputs and the new states."""
    op, activate = layer.op, ACTIVATIONS[layer.activation][0]
    hidden, cell = (arrays[layer.states[i]].reshape(layer.sizes.sequences, -1) for i in (0, -1))
    shares = []
    for gate in layer.gates:
        share = (0 if gate.norm else arrays[gate.bias]) + dense.product(op, arrays[layer.x], gate.weights, arrays)
        if gate.aux_weights:
            share += dense.product(op, arrays[layer.aux], gate.aux_weights, arrays)
        shares.append(layer.by_time(share))

    def total(place: int) -> np.ndarray:
        _, recurrent, bias, _, peephole, norm = layer.gates[place]
        fed_back = arrays[recurrent] * hidden if layer.diagonal else dense.product(op, hidden, recurrent, arrays)
        x = shares[place][time] + fed_back
        if peephole:
            x += (arrays[peephole] if peephole.dtype.kind == "f" else dense.dequantized(peephole)) * cell
        return _standardized(x) * arrays[norm] + arrays[bias] if norm else x

    outputs = np.empty(layer.shape, np.float32)
    for time in layer.times:
        if len(layer.gates) == 1:
            hidden = activate(total(OUTPUT))
        else:
            forget, candidate = sigmoids.logistic(total(FORGET)), activate(total(CANDIDATE))
            admitted = sigmoids.logistic(total(INPUT)) if len(layer.gates) > INPUT else 1 - forget
            cell = _clipped(forget * cell + candidate * admitted, op.options.get("cell_clip", 0))
            # Without an activation, LiteRT leaves the candidate where it means to put the cell state.
            hidden = sigmoids.logistic(total(OUTPUT)) * (candidate if layer.activation == "NONE" else activate(cell))
        if layer.projection:
            bias = arrays[layer.projection_bias] if layer.projection_bias else 0
            hidden = _clipped(
                bias + dense.product(op, hidden, layer.projection, arrays), op.options.get("proj_clip", 0)
            )
        layer.by_time(outputs)[time] = hidden
    return [outputs, hidden, cell][: 1 + len(layer.states)]


def _scale(weights: Operand | None) -> float:
    return weights.scale if weights and weights.dtype.kind != "f" else 1.0


def cell(layer: Layer, ctx: Lowering, values: Values) -> Cell:
    op, gates, (sequences, _, count, cells, outputs) = layer.op, layer.gates, layer.sizes

    def vector(operand: Operand | None, length: int = cells) -> Value:
        if operand is None:
            return constant(np.zeros(length, np.float32))
        return values[operand] if operand.dtype.kind == "f" else constant(dense.dequantized(operand))

    def vectors(field: str) -> Value:
        return dense.joined(ctx, [vector(getattr(gate, field)) for gate in gates])

    start = None if layer.normalized else vectors("bias")
    shares = ctx.store(dense.added_products(op, ctx, start, values[layer.x], [g.weights for g in gates], values))
    if aux_weights := [gate.aux_weights for gate in gates if gate.aux_weights]:
        shares = ctx.store(dense.added_products(op, ctx, shares, values[layer.aux], aux_weights, values))
    parts: dict[str, Value] = {"shares": shares}
    if layer.diagonal:
        parts["diagonal"] = vectors("recurrent").reshape((count, cells))
    else:
        parts["recurrent"] = dense.stacked(ctx, [gate.recurrent for gate in gates], values)
    if layer.peeps:
        parts["peepholes"] = vectors("peephole").broadcast((sequences, count * cells))
    if layer.normalized:
        parts["norms"], parts["biases"] = (vectors(field).reshape((count, cells)) for field in ("norm", "bias"))
    if layer.projection:
        parts["projection"] = dense.stacked(ctx, [layer.projection], values)
        parts["projection_bias"] = vector(layer.projection_bias, outputs)
    numbers = {
        "RECURRENT_SCALE": np.array([_scale(gate.recurrent) for gate in gates]),
        "PROJECTION_SCALE": _scale(layer.projection),
        "CELL_CLIP": op.options.get("cell_clip", 0),
        "PROJECTION_CLIP": op.options.get("proj_clip", 0),
    }
    activation = "$tanh(x0)" if layer.activation == "TANH" else ACTIVATIONS[layer.activation][1]
    options = {"LINEAR": layer.activation == "NONE", "ASYMMETRIC": dense.asymmetric(op)}
    return Cell(parts, numbers, {"ACTIVATION": activation, **options})
