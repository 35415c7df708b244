"""An element computed by a user's OpenCL source."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tflrun.kernels.expr import Code, Load, Value
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Custom(Value):
    """`text` returns the element at the row-major position `i`. It reads input n by `xn(position)`."""

    text: str
    scalars: Mapping[str, np.generic]

    widest = 1

    def code(self, width: int, columns: int, target: Target) -> Code:
        lines = [f"const int i = row * {self.columns} + col, y_shape[] = {{{_lengths(self)}}};"]
        defines, loads = {}, dict[str, Load]()
        for n, x in enumerate(self.inputs):
            lines.append(f"const int x{n}_size = {x.size}, x{n}_shape[] = {{{_lengths(x)}}};")
            defines[f"x{n}(at)"] = f"input{n}(0, clamp((int)(at), 0, {x.size - 1}))" if x.size else "0"
            loads |= {f"input{n}": Load(x, 1, x.size)} if x.size else {}
        return Code("\n".join([*lines, "{", self.text, "}"]), defines, loads, scalars=self.scalars)

    def own_work(self, width: int) -> float:
        return 200 + 8 * sum(x.work(1) for x in self.inputs)


def _lengths(value: Value) -> str:
    return ", ".join(map(str, value.shape or (1,)))
