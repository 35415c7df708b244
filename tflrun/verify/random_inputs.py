"""Seeded random inputs for an interpreter, ours or LiteRT's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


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
