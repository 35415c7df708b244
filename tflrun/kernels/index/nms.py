"""Non-maximum suppression."""

from dataclasses import dataclass

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, source
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Suppressed(Value):
    """[sets, wanted]: the keys of the boxes that survive, best first, then keys with score and index 0.

    The inputs are keys [sets, length], each row descending, and the four corners of each one's box.
    """

    threshold: float

    is_anchor = True


@dataclass(frozen=True, eq=False)
class Suppress(Kernel):
    main: Suppressed

    computes = Suppressed

    def cost(self, target: Target) -> float:
        sets, wanted = self.main.shape
        work = wanted * 200 + 12 * (self.main.inputs[0].work(1) + self.main.inputs[1].work(4))
        return (
            cost.cpu_time(target, sets, 4 * work) if target.caps.cpu else float(cost.gpu_time(target, sets, work, work))
        )

    def body(self, target: Target) -> Body:
        keys, boxes = self.main.inputs
        sets, wanted = self.main.shape
        defines = {"LENGTH": keys.shape[1], "WANTED": wanted}
        loads = {"keys": Load(keys, 1, keys.columns), "boxes": Load(boxes, 4, 4 * keys.columns)}
        code = Code(source("index/nms"), defines, loads, scalars={"threshold": np.float32(self.main.threshold)})
        return Body(code, sets, 1, wanted, 20 * wanted + 16)
