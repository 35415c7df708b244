"""Reading rows at positions that come from data."""

from dataclasses import dataclass

from tflrun.kernels.target import Target
from tflrun.kernels.values import Code, Load, Value, View, source


@dataclass(frozen=True, eq=False)
class Gather(Value):
    """From x [*lengths, columns] and indices [rows, len(lengths)] to [rows, columns].

    An index out of range reads nothing and raises `fault`.
    """

    fault: View | None  # None for indices that are known to be in range

    @property
    def checks(self) -> bool:
        return self.fault is not None

    def code(self, width: int, columns: int, target: Target) -> Code:
        x, indices = self.inputs
        defines: dict[str, int | str] = {
            "CHECKED": self.checks,
            "AXES": indices.columns,
            "LENGTHS": ", ".join(map(str, x.shape[:-1])),
        }
        loads = {"x": Load(x, width, columns), "indices": Load(indices, 1, indices.columns)}
        return Code(source("gather"), defines, loads, {"fault": self.fault} if self.fault else {})

    def own_work(self, width: int) -> float:
        x, indices = self.inputs
        return 50 + x.work(width) + indices.columns * (indices.work(1) + 4)
