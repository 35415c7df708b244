"""Drawing classes by their weights."""

from dataclasses import dataclass

from tflrun.kernels.target import Target
from tflrun.kernels.values import Code, Load, Value, source


@dataclass(frozen=True, eq=False)
class Draw(Value):
    """From float64 weights [rows, classes] and shares in [0, 1) [rows, samples] to classes [rows, samples]."""

    @property
    def widest(self) -> int:
        return 1

    def code(self, width: int, columns: int, target: Target) -> Code:
        weights, shares = self.inputs
        loads = {"weights": Load(weights, 1, weights.columns), "shares": Load(shares, 1, columns)}
        return Code(source("draw"), {"CLASSES": weights.columns}, loads)

    def own_work(self, width: int) -> float:
        weights, shares = self.inputs
        return shares.work(1) + 2 * weights.columns * (weights.work(1) + 4)
