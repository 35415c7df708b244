"""Constants that a file does not store as plain arrays: sparse tensors and strings."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from tflrun.core.ir import STRING, Shape
from tflrun.errors import require


def strings(raw: np.ndarray) -> np.ndarray:
    """The buffer starts with int32: the count, then the offset of each string and of the end."""
    header, content = raw[: raw.size // 4 * 4].view(np.int32), raw.tobytes()
    require(header.size and 0 <= header[0] <= header.size - 2, "a list of strings is cut short")
    offsets = header[1 : int(header[0]) + 2].astype(np.int64)
    require((np.diff(offsets, prepend=0, append=raw.size) >= 0).all(), "a string lies outside its buffer")
    return np.array([content[start:end] for start, end in pairwise(offsets.tolist())], STRING)


def densify(values: np.ndarray, shape: Shape, sparsity: Mapping[str, Any]) -> np.ndarray:
    """Each level of `dim_metadata` walks an axis or the inside of a block, densely or as compressed rows."""
    order, blocked = sparsity["traversal_order"].tolist(), np.ravel(sparsity.get("block_map", [])).tolist()
    levels, rank = sparsity["dim_metadata"], len(shape)
    valid = sorted(order) == list(range(rank + len(blocked))) and len(levels) == len(order)
    require(valid and len(set(blocked) & set(range(rank))) == len(blocked), "the order of a sparse tensor is invalid")
    lengths, steps = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for position, axis in enumerate(blocked):
        block = levels[order.index(rank + position)].get("dense_size", 0)
        require(block > 0 and shape[axis] % block == 0, f"blocks of {block} do not fit the sparse shape {list(shape)}")
        lengths, steps = [*lengths, block], [*steps, steps[axis]]
        lengths[axis], steps[axis] = shape[axis] // block, steps[axis] * block
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels):
        if "dense_size" in level:
            require(level["dense_size"] == lengths[axis], f"a sparse tensor's levels do not fit {list(shape)}")
            require(len(places) * lengths[axis] <= math.prod(shape), "a sparse tensor repeats its elements")
            places = (places[:, None] + np.arange(lengths[axis]) * steps[axis]).ravel()
        else:
            ends = level["array_segments"][: len(places) + 1].astype(np.int64)
            valid = len(ends) == len(places) + 1 and ends[0] == 0 and (np.diff(ends) >= 0).all()
            require(valid and ends[-1] <= len(level["array_indices"]), "a sparse tensor's segments are invalid")
            indices = level["array_indices"][: ends[-1]].astype(np.int64)
            require(((indices >= 0) & (indices < lengths[axis])).all(), "a sparse tensor's index is out of range")
            places = np.repeat(places, np.diff(ends)) + indices * steps[axis]
    require(len(values) >= len(places), f"a sparse tensor has {len(values)} of its {len(places)} values")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values[: len(places)]
    return dense.reshape(shape)
