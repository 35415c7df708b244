"""When a stage gets kernels for its own shapes, and when it runs on shape-generic ones that need no build."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from tflrun.core import limits

_RUNS, _SECONDS = 8, 0.02  # a stage that has reached both is likely to repay its build


@dataclass
class Usage:
    """Of a generic stage."""

    runs: int = 0
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.runs += 1
        self.seconds += seconds

    @property
    def is_hot(self) -> bool:
        return self.runs >= _RUNS and self.seconds >= _SECONDS


class Variety:
    """The first few shapes that were met at each place in a graph. They are specialised at once."""

    def __init__(self) -> None:
        self._met: dict[Hashable, set[Hashable]] = defaultdict(set)

    def admits(self, place: Hashable, shapes: Hashable) -> bool:
        if len(met := self._met[place]) < limits.limit("specialized_shapes"):
            met.add(shapes)
        return shapes in met
