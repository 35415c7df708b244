"""Timing an interpreter, ours or LiteRT's, from arrays in to arrays out."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import numpy as np

Feed = Sequence[np.ndarray]


def caller(interpreter: Any, outputs: Sequence[int] | None = None) -> Callable[[Feed], list[np.ndarray]]:
    """A function that sets the inputs, invokes, and gets the tensors in `outputs`, by default the model's."""
    inputs = [detail["index"] for detail in interpreter.get_input_details()]
    wanted = [detail["index"] for detail in interpreter.get_output_details()] if outputs is None else outputs

    def call(feed: Feed) -> list[np.ndarray]:
        for index, array in zip(inputs, feed):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in wanted]

    return call


def median_latency(call: Callable[[Feed], Any], feeds: Sequence[Feed], runs: int) -> float:
    """Microseconds, over `runs` calls that cycle through `feeds`, after a warm-up that has each."""
    times = []
    for iteration in range(runs + len(feeds) + runs // 10):
        feed, start = feeds[iteration % len(feeds)], time.perf_counter()
        call(feed)
        times.append(time.perf_counter() - start)
    return median(times[-runs:]) * 1e6
