"""Where the answers for a recording go, one by one. A sink is a context manager that gives a function of a `Moment`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tflrun.tasks.decoders.base import Answer
from tflrun.tasks.media.pictures import Viewport


class Moment(NamedTuple):
    """A window of a sound or a frame of a video."""

    start: float  # in seconds
    end: float
    entry: dict[str, Any]  # for JSON: when it is, and its answer or `error`
    answer: Answer
    arrays: Sequence[np.ndarray]  # the model's outputs if they were kept, then those of its tail; none after an error
    pixels: np.ndarray | None = None
    viewport: Viewport | None = None


Sink = Callable[[Moment], object]
