"""Non-maximum suppression in which overlap may lower a score instead of removing the box."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Decayed(Value):
    """[wanted]: the keys of the picks with their last scores, then keys with score and index 0."""

    @classmethod
    def of(cls, keys: Value, boxes: Value, settings: Value, wanted: int) -> Self:
        """`keys` fall, and `boxes` go with them. `settings`: the overlap limit, least score and sigma."""
        return cls((wanted,), keys.dtype, (keys, boxes, settings))

    @property
    def heavy(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Decay(Kernel):
    core: Decayed

    @classmethod
    def candidates(cls, value: Value, output: View, core: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(core, Decayed):
            yield cls(value, output, core)

    def cost(self, target: Target) -> float:
        keys, boxes, _ = self.core.inputs
        turns = min(self.core.size, keys.size)
        work = turns * (300 + 30 * (keys.work(1) + boxes.work(4)))
        if target.caps.cpu:
            return cost.cpu_time(target, 1, 4 * work)
        return float(cost.gpu_time(target, 1, work, 2 * turns * cost.TRIP_CYCLES))

    def body(self, target: Target) -> Body:
        keys, boxes, settings = self.core.inputs
        states, picks = (View.empty(n, np.float32) for n in ((keys.size, 2), (min(self.core.size, keys.size), 4)))
        loads = {"keys": Load(keys, 1, keys.size), "boxes": Load(boxes, 4, 4), "settings": Load(settings, 1, 3)}
        defines = {"LENGTH": keys.size, "WANTED": self.core.size}
        code = Code(source("index/soft_nms"), defines, loads, {"state_memory": states, "pick_memory": picks})
        return Body(code, 1, 1, self.core.size, 8 * target.caps.group_size)
