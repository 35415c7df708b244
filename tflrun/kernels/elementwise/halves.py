"""A concatenation as a value, so that it can be computed where it is read."""

from dataclasses import dataclass

from tflrun.kernels.expr import Code, Load, Value
from tflrun.kernels.strides import common_width
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Halves(Value):
    """Each row is a row of the first input and then one of the second. It reads both, so that no load waits."""

    @property
    def widest(self) -> int:
        return common_width(self.columns // 2)

    def code(self, width: int, columns: int, target: Target) -> Code:
        half = columns // 2
        text = f"""const VEC(T) a = front(row, MOD(col, {half})), b = back(row, MOD(col, {half}));
return col < {half} ? a : b;"""
        return Code(text, loads={name: Load(x, width, half) for name, x in zip(("front", "back"), self.inputs)})

    def own_work(self, width: int) -> float:
        return 2 + width + sum(x.work(width) for x in self.inputs)
