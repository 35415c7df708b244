"""One direction of an LSTM or RNN: which of an operator's inputs are what, and the shapes and types they must have."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tflrun.core.ir import Operand, Operator, Shape
from tflrun.errors import require
from tflrun.kernels.rnn.sequence import Sizes
from tflrun.ops import quantized as q

OUTPUT, FORGET, CANDIDATE, INPUT = range(4)


class Gate(NamedTuple):
    weights: Operand
    recurrent: Operand
    bias: Operand
    aux_weights: Operand | None = None
    peephole: Operand | None = None
    norm: Operand | None = None


def needed(op: Operator, position: int) -> Operand:
    operand = op.optional(position)
    require(operand is not None, f"its input {position} is missing")
    assert operand is not None
    return operand


def expect(operand: Operand | None, dtype: DTypeLike, *shape: int) -> None:
    if operand is not None:
        fits = (operand.dtype, operand.shape) == (np.dtype(dtype), shape)
        require(fits, f"tensor '{operand.name}' must be {np.dtype(dtype)}{list(shape)}, not {operand.describe()}")


def expect_state(operand: Operand, dtype: DTypeLike, sequences: int, length: int) -> None:
    if (operand.dtype, operand.size) != (np.dtype(dtype), sequences * length):
        expect(operand, dtype, sequences, length)


def expect_weights(operand: Operand | None, dtype: DTypeLike, *shape: int) -> None:
    expect(operand, dtype, *shape)
    if operand is not None:
        require(operand.size, f"the weights '{operand.name}' are empty")
        if operand.dtype.kind != "f":
            q.check_scales(operand, pruned=True)
            require(operand.is_constant, f"the quantised weights '{operand.name}' must be a constant")


@dataclass(frozen=True)
class Layer:
    op: Operator
    x: Operand
    gates: list[Gate]  # in the order of OUTPUT to INPUT
    states: tuple[Operand, ...]  # the hidden state and, for an LSTM, the cell state
    projection: Operand | None = None
    projection_bias: Operand | None = None
    aux: Operand | None = None  # a second input, with weights of its own
    backward: bool = False

    @property
    def time_major(self) -> bool:
        return self.x.rank == 2 or self.op.options.get("time_major", False)

    @property
    def activation(self) -> str:
        return self.op.activation

    @property
    def diagonal(self) -> bool:
        return self.op.name == "UNIDIRECTIONAL_SEQUENCE_LSTM" and self.gates[OUTPUT].recurrent.rank == 1

    @property
    def normalized(self) -> bool:
        return self.gates[OUTPUT].norm is not None

    @property
    def peeps(self) -> bool:
        return self.gates[OUTPUT].peephole is not None

    @cached_property
    def sizes(self) -> Sizes:
        weights, recurrent = self.gates[OUTPUT][:2]
        require(weights.rank == 2 and recurrent.rank, "the weights must be matrices")
        steps, sequences = (1, *self.x.shape)[-3:-1][:: 1 if self.time_major else -1]
        cells = weights.shape[0]
        return Sizes(sequences, steps, len(self.gates), cells, recurrent.shape[-1] if self.projection else cells)

    @property
    def times(self) -> range:
        return range(self.sizes.steps)[:: -1 if self.backward else 1]

    def by_time(self, rows: np.ndarray) -> np.ndarray:
        """A [steps, sequences, n] view of an array with the input's order of rows."""
        sequences, steps = self.sizes[:2]
        if self.time_major:
            return rows.reshape(steps, sequences, -1)
        return rows.reshape(sequences, steps, -1).swapaxes(0, 1)

    @property
    def shape(self) -> Shape:
        return (*self.x.shape[:-1], self.sizes.outputs)

    def check(self) -> None:
        sequences, _, _, cells, outputs = self.sizes
        integer, stored = self.x.dtype == np.int8, self.gates[OUTPUT].weights.dtype
        allowed = ("int8",) if integer else ("float32", "int8", "uint8")
        require(stored.name in allowed, f"{self.x.dtype.name} input cannot have {stored.name} weights")
        wide, widest = (np.int16, np.int32) if integer else (np.float32, np.float32)
        for place, gate in enumerate(self.gates):
            expect_weights(gate.weights, stored, cells, self.x.shape[-1])
            if self.diagonal:
                expect(gate.recurrent, np.float32, outputs)
            else:
                expect_weights(gate.recurrent, stored, cells, outputs)
            expect(gate.bias, widest, cells)
            expect_weights(gate.peephole, wide if integer else stored, cells)
            expect_weights(gate.norm, wide, cells)
            require(place == CANDIDATE or bool(gate.peephole) == self.peeps, "only some gates have peepholes")
            require(bool(gate.norm) == self.normalized, "only some gates have layer normalisation")
            require(bool(gate.aux_weights) == bool(self.aux), "the second input or some of its weights are missing")
            if self.aux:
                expect_weights(gate.aux_weights, stored, cells, self.aux.shape[-1])
        require(not self.diagonal or (outputs == cells and not integer), "its recurrent weights cannot be diagonal")
        expect_weights(self.projection, stored, outputs, cells)
        expect(self.projection_bias, widest, outputs)
        require(self.projection or not self.projection_bias, "it has a projection bias without weights")
        for state, dtype, length in zip(self.states, (self.x.dtype, wide), (outputs, cells)):
            expect_state(state, dtype, sequences, length)
        for clip in ("cell_clip", "proj_clip"):
            require(self.op.options.get(clip, 0) >= 0, f"its {clip} must not be negative")
