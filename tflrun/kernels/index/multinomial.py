"""Drawing classes by their weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.reduce.fold import Fold
from tflrun.kernels.target import Target
from tflrun.kernels.window.pad import pad


@dataclass(frozen=True, eq=False)
class Draw(Value):
    """From float64 weights [rows, classes] and shares in [0, 1) [rows, samples] to classes [rows, samples].

    A third input has the sum of each `block` weights, so that no work-item walks through a whole vocabulary.
    """

    block: int

    needs_doubles = True
    widest = 1

    @classmethod
    def of(cls, weights: Value, shares: Value, dtype: np.dtype, store: Callable[[Value], View]) -> Self:
        block = math.isqrt(weights.columns)
        filled = pad(weights, [(0, 0), (0, -weights.columns % block)])
        sums = Fold.of(filled.reshape((filled.size // block, block, 1)), "as_ulong(as_double(a) + as_double(b))", 0)
        blocks = store(sums).reshape((weights.shape[0], filled.columns // block))
        return cls(shares.shape, dtype, (weights, shares, blocks), block)

    def code(self, width: int, columns: int, target: Target) -> Code:
        weights, _, blocks = self.inputs
        loads = {name: Load(x, 1, x.columns) for name, x in zip(("weights", "shares", "blocks"), self.inputs)}
        return Code(
            source("index/multinomial"),
            {"CLASSES": weights.columns, "BLOCK": self.block, "BLOCKS": blocks.columns},
            loads,
        )

    def own_work(self, width: int) -> float:
        weights, shares, blocks = self.inputs
        return shares.work(1) + self.block * (weights.work(1) + 4) + 2 * blocks.columns * (blocks.work(1) + 4)
