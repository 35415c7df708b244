"""Feeding an interpreter, ours or LiteRT's: random inputs, one call from arrays to arrays, and its timing."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

Feed = Sequence[np.ndarray]


def random_inputs(interpreter: Any, seed: int = 0) -> list[np.ndarray]:
    return random_arrays(interpreter.get_input_details(), seed)


def random_arrays(details: Sequence[Mapping[str, Any]], seed: int, words: Sequence[bytes] = ()) -> list[np.ndarray]:
    """Floats in [0, 1), 8 and 16-bit integers over their range, and 0 or 1 for types that tend to hold indices.

    Strings are drawn from `words` and one word that is not among them.
    """
    generator, arrays = np.random.default_rng(seed), []
    for detail in details:
        dtype, shape = np.dtype(detail["dtype"]), tuple(detail["shape"])
        if dtype.kind in "SO":
            array: np.ndarray = generator.choice(np.array([*words, b"unlisted"], object), shape)
            dtype = np.dtype(object)
        elif dtype.kind in "iu" and dtype.itemsize <= 2:
            array = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        else:
            array = generator.integers(0, 2, shape) if dtype.kind in "iub" else generator.random(shape)
        arrays.append(np.asarray(array).astype(dtype))
    return arrays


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
    """Microseconds, over `runs` calls that take turns among `feeds`, after a warm-up that has each."""
    times = []
    for iteration in range(runs + len(feeds) + runs // 10):
        feed, start = feeds[iteration % len(feeds)], time.perf_counter()
        call(feed)
        times.append(time.perf_counter() - start)
    return median(times[-runs:]) * 1e6
