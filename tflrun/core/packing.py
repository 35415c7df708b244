"""Narrow forms of numbers: float16, and integers of less than a byte, the first of which is in the lowest bits."""

import numpy as np

from tflrun.errors import OperatorError

PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
OVERFLOW = "a value is beyond the range of float16 (65504): use precision='fast' or 'exact' for this model"


def weights_as_float16(floats: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return floats.astype(np.float16)
    except FloatingPointError:
        raise OperatorError(f"in the model's weights, {OVERFLOW}") from None


def unpack(raw: np.ndarray, bits: int, dtype: np.dtype) -> np.ndarray:
    """A flat array with an int8 or uint8 for each element."""
    elements = np.empty((raw.size, 8 // bits), dtype)
    for position in range(8 // bits):
        elements[:, position] = (raw << (8 - bits - position * bits)).view(dtype) >> (8 - bits)
    return elements.ravel()


def pack(elements: np.ndarray, bits: int) -> np.ndarray:
    fields = np.pad(elements.ravel().view(np.uint8) & (2**bits - 1), (0, -elements.size % (8 // bits)))
    return np.bitwise_or.reduce(fields.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8), axis=1)
