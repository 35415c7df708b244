"""How a known LiteRT bug is described."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tflrun.core.ir import Operator


class KnownBug(NamedTuple):
    """Why LiteRT's results are wrong or undefined, and where: a mask that broadcasts to each, or by default in all."""

    reason: str
    masks: Sequence[np.ndarray | bool] = ()


Arrays = list[np.ndarray]
Finder = Callable[[Operator, Arrays, Arrays], KnownBug | None]  # from LiteRT's inputs and results of an operator
