"""LSTM and RNN for one step, along a sequence, and along it in both directions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tflrun.core.ir import Operand, Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, View, apply
from tflrun.kernels.rnn.sequence import Recurrence
from tflrun.ops.recurrent import basic, fixed, floats
from tflrun.ops.recurrent.dense import Values
from tflrun.ops.recurrent.layer import Gate, Layer, expect, needed
from tflrun.ops.registry import FLOAT, Lowering, declared_types, define


def _lstm(op: Operator, first: int, states: int, aux_weights: int | None = None, **details: Any) -> Layer:
    """A file lists the gates as input, forget, candidate, output, for one kind of parameter after the other."""

    def gate(i: int, peephole: int | None) -> Gate:
        weights, recurrent, bias = (needed(op, first + start + i) for start in (0, 4, 11))
        aux, norm = (op.optional(aux_weights + i), None) if aux_weights else (None, op.optional(20 + i))
        return Gate(weights, recurrent, bias, aux, op.optional(first + peephole) if peephole else None, norm)

    gates = [gate(3, 10), gate(1, 9), gate(2, None)]
    if op.optional(first) or op.optional(first + 4):
        gates.append(gate(0, 8))
    details |= {"projection": op.optional(first + 15), "projection_bias": op.optional(first + 16)}
    return Layer(op, gates=gates, states=(needed(op, states), needed(op, states + 1)), **details)


def _rnn(op: Operator, first: int, aux_weights: int, **details: Any) -> Layer:
    gate = Gate(needed(op, first), needed(op, first + 1), needed(op, first + 2), op.optional(aux_weights))
    return Layer(op, gates=[gate], states=(needed(op, first + 3),), **details)


def _directions(x: Operand, second: Operand | None, weighted: Operand | None) -> list[dict[str, Any]]:
    """A second input without weights of its own replaces the first in the backward direction."""
    if second:
        expect(second, np.float32, *x.shape[:2], second.shape[-1] if second.rank else 0)
    aux = second if weighted else None
    return [{"x": x, "aux": aux}, {"x": x if aux else second or x, "aux": aux, "backward": True}]


def layers_of(op: Operator) -> list[Layer]:
    x, rank = op.inputs[0], 3 if "SEQUENCE" in op.name else 2
    require(x.rank == rank, f"the input {list(x.shape)} must have {rank} dimensions")
    if op.name == "BIDIRECTIONAL_SEQUENCE_LSTM":
        forward, backward = _directions(x, op.optional(39), op.optional(41))
        return [_lstm(op, 1, 35, 40, **forward), _lstm(op, 18, 37, 44, **backward)]
    if op.name == "BIDIRECTIONAL_SEQUENCE_RNN":
        forward, backward = _directions(x, op.optional(9), op.optional(10))
        return [_rnn(op, 1, 10, **forward), _rnn(op, 5, 11, **backward)]
    return [_lstm(op, 1, 18, x=x) if "LSTM" in op.name else _rnn(op, 1, 5, x=x)]


def arranged(op: Operator, results: Sequence[Sequence[Any]], merge: Callable[[list[Any]], Any]) -> list[Any]:
    """From the output and the states of each layer, all outputs and then all states."""
    outputs = [result[0] for result in results]
    states = [state for result in results for state in result[1:]]
    return ([merge(outputs)] if op.options.get("merge_outputs") else outputs) + states


def _infer(op: Operator) -> list[Shape]:
    layers, x = layers_of(op), op.inputs[0]
    for layer in layers:
        layer.check()
    results = [[layer.shape, *(state.shape for state in layer.states)] for layer in layers]
    shapes = arranged(op, results, lambda parts: (*x.shape[:-1], sum(part[-1] for part in parts)))
    for y in op.outputs[: -sum(len(layer.states) for layer in layers)]:
        require(y.dtype == x.dtype, f"its input is {x.dtype.name}, but its output {y.dtype.name}")
    if x.dtype == np.int8:
        fixed.numbers(layers[0])
    return shapes


def _reference(op: Operator, *arrays: np.ndarray) -> list[np.ndarray]:
    def run(layer: Layer) -> list[np.ndarray]:
        if not layer.x.size:
            return [np.empty(layer.shape, layer.x.dtype), *(given[state] for state in layer.states)]
        return (fixed if layer.x.dtype == np.int8 else floats).run(layer, given)

    given = dict(zip(op.operands, arrays))
    return arranged(op, [run(layer) for layer in layers_of(op)], lambda parts: np.concatenate(parts, axis=-1))


def _recur(layer: Layer, ctx: Lowering, values: Values) -> list[Value]:
    (sequences, steps, _, cells, outputs), states = layer.sizes, [values[state] for state in layer.states]
    if not layer.x.size:
        return [View.empty(layer.shape, layer.x.dtype), *states]
    cell = (fixed if layer.x.dtype == np.int8 else floats).cell(layer, ctx, values)
    first = {
        name: x.reshape((sequences, x.size // sequences)) for name, x in zip(("first_hidden", "first_cell"), states)
    }
    cell = cell._replace(parts={**cell.parts, **first})
    stored = ctx.store(Recurrence.of(layer.sizes, cell, layer.time_major, layer.backward))
    size = steps * sequences * outputs
    y = stored.slice(0, 0, size).reshape((steps, sequences, outputs) if layer.time_major else layer.shape)
    hidden = y.slice(0 if layer.time_major else 1, layer.times[-1], 1)
    results = [x if x.dtype == layer.x.dtype else apply("x0", layer.x.dtype, x, on_vectors=True) for x in (y, hidden)]
    return results + ([stored.slice(0, size, sequences * cells)] if len(states) > 1 else [])


def _lower(op: Operator, ctx: Lowering, *values: Value) -> list[Value]:
    results = [_recur(layer, ctx, dict(zip(op.operands, values))) for layer in layers_of(op)]
    return arranged(op, results, lambda parts: ctx.concatenate(parts, 2))


def _refuses(op: Operator) -> str | None:
    x, diagonal = op.inputs[0], {weights.rank == 1 for weights in op.operands[5:9] if weights}
    weights = op.optional(2)
    if x.dtype == np.int8 and len(op.intermediates) == 12:
        return "8-bit gates"
    if any(operand.sparsity and operand.dtype.kind != "f" for operand in op.inputs):
        return "sparse quantised weights"
    if op.name == "UNIDIRECTIONAL_SEQUENCE_LSTM" and len(diagonal) > 1:
        return "diagonal weights for only some gates"
    projection = op.optional(16)
    if x.dtype == np.int8 and op.optional(11) and projection and projection.shape[:1] > projection.shape[1:]:
        return "int8 peepholes with a projection that widens"
    linear = op.activation == "NONE"
    if linear and weights and weights.dtype.kind == "f" and (diagonal == {True} or op.optional(41)):
        return "no activation, with diagonal weights or a second input"
    return None


def _either(of_basic: Callable[..., Any], of_full: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *arguments: (of_basic if op.options.get("kernel_type") else of_full)(op, *arguments)


def _refuses_full(op: Operator) -> str | None:
    return "uint8" if op.inputs[0].dtype == np.uint8 else _refuses(op)


def _define(name: str, dtypes: Sequence[str], **details: Any) -> None:
    define(name, dtypes, _infer, _reference, _lower, result_type=declared_types, **details)


_define("RNN", FLOAT, inputs=(5, 5), state=(4,))
_define("UNIDIRECTIONAL_SEQUENCE_RNN", FLOAT, inputs=(5, 5), state=(4,))
_define("BIDIRECTIONAL_SEQUENCE_RNN", FLOAT, inputs=(9, 12), state=(4, 8))
_define("UNIDIRECTIONAL_SEQUENCE_LSTM", (*FLOAT, "int8"), inputs=(1, 24), state=(18, 19), refuses=_refuses)
_define("BIDIRECTIONAL_SEQUENCE_LSTM", FLOAT, inputs=(1, 48), state=(35, 36, 37, 38), refuses=_refuses)
define(
    "LSTM",
    (*FLOAT, "int8", "uint8"),
    _either(basic.infer, _infer),
    _either(basic.reference, _reference),
    _either(basic.lower, _lower),
    inputs=(1, 24),
    state=_either(lambda op: (1, 4), lambda op: (18, 19)),
    result_type=declared_types,
    refuses=_either(basic.refuses, _refuses_full),
    remark="uint8 is for the basic kernel, and int8 for the full one.",
)
