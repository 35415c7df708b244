"""Integers of less than a byte. The first element of each byte is in its lowest bits."""

import numpy as np

PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}


def unpack(raw: np.ndarray, bits: int, dtype: np.dtype) -> np.ndarray:
    """A flat array with an int8 or uint8 for each element."""
    elements = np.empty((raw.size, 8 // bits), dtype)
    for position in range(8 // bits):
        elements[:, position] = (raw << (8 - bits - position * bits)).view(dtype) >> (8 - bits)
    return elements.ravel()


def pack(elements: np.ndarray, bits: int) -> np.ndarray:
    fields = np.pad(elements.ravel().view(np.uint8) & (2**bits - 1), (0, -elements.size % (8 // bits)))
    return np.bitwise_or.reduce(fields.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8), axis=1)
