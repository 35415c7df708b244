"""Non-maximum suppression in which overlap may lower a score instead of removing the box."""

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

    is_anchor = True

    @classmethod
    def of(cls, keys: Value, boxes: Value, thresholds: Value, wanted: int) -> Self:
        """`keys` descend, and `boxes` go with them. `thresholds`: the overlap limit, least score and sigma."""
        return cls((wanted,), keys.dtype, (keys, boxes, thresholds))


@dataclass(frozen=True, eq=False)
class Decay(Kernel):
    main: Decayed

    computes = Decayed

    def cost(self, target: Target) -> float:
        keys, boxes, _ = self.main.inputs
        iterations = min(self.main.size, keys.size)
        work = iterations * (300 + 30 * (keys.work(1) + boxes.work(4)))
        if target.caps.cpu:
            return cost.cpu_time(target, 1, 4 * work)
        return float(cost.gpu_time(target, 1, work, 2 * iterations * cost.TRIP_CYCLES))

    def body(self, target: Target) -> Body:
        keys, boxes, thresholds = self.main.inputs
        states, picks = (View.empty(n, np.float32) for n in ((keys.size, 2), (min(self.main.size, keys.size), 4)))
        loads = {"keys": Load(keys, 1, keys.size), "boxes": Load(boxes, 4, 4), "thresholds": Load(thresholds, 1, 3)}
        defines = {"LENGTH": keys.size, "WANTED": self.main.size}
        code = Code(source("index/soft_nms"), defines, loads, {"state_memory": states, "pick_memory": picks})
        return Body(code, 1, 1, self.main.size, 8 * target.caps.group_size)
