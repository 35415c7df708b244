"""A value inside a border."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tflrun.core.ir import Shape
from tflrun.kernels import strides as layout
from tflrun.kernels.expr import Code, Load, Value, constant
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Pad(Value):
    before: Shape
    fill: np.generic

    @property
    def widest(self) -> int:
        return layout.common_width(self.columns, self.inputs[0].columns, self.before[-1])

    def code(self, width: int, columns: int, target: Target) -> Code:
        x = self.inputs[0]
        outer, inner = self.shape[:-1], x.shape[:-1]
        indices = [
            f"(MOD(DIV(row, {unit}), {n}) - {b})" for unit, n, b in zip(layout.row_major(outer), outer, self.before)
        ]
        tests = [f"WITHIN({index}, {n})" for index, n, padded in zip(indices, inner, outer) if n != padded]
        row = " + ".join(f"{index} * {unit}" for index, unit in zip(indices, layout.row_major(inner)))
        col = f"col - {self.before[-1]}"
        inside = " && ".join([*tests, f"WITHIN({col}, {x.columns})"])
        text = f"""WORDS words = AS(WORDS, (VEC(T))fill);
if ({inside}) words = AS(WORDS, x({row if tests else "row"}, {col}));
return AS(VEC(T), words);"""
        return Code(text, loads={"x": Load(x, width, x.columns)}, scalars={"fill": self.fill})

    def own_work(self, width: int) -> float:
        padded = sum(new != old for new, old in zip(self.shape, self.inputs[0].shape))
        return 6 * padded + self.inputs[0].work(width)


def pad(x: Value, paddings: Sequence[Sequence[int]], fill: float = 0) -> Value:
    """`paddings` has the counts before and after for each axis."""
    shape = tuple(n + before + after for n, (before, after) in zip(x.shape, paddings))
    if shape == x.shape:
        return x
    if x.size == 0:
        return constant(fill, x.dtype).broadcast(shape)
    return Pad(shape, x.dtype, (x,), tuple(before for before, _ in paddings), x.dtype.type(fill))
