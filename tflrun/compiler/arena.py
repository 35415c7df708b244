"""Arena planning: from sizes and lifetimes to offsets."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np


class Block(NamedTuple):
    """`size` bytes that are in use from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def align(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def peak(blocks: Sequence[Block]) -> int:
    """The most bytes alive at once, which no arena can beat."""
    change = [0] * (max((block.last for block in blocks), default=0) + 2)
    for block in blocks:
        change[block.first] += block.size
        change[block.last + 1] -= block.size
    return max(accumulate(change))


def extent(blocks: Sequence[Block], offsets: Sequence[int]) -> int:
    return max((offset + block.size for block, offset in zip(blocks, offsets)), default=0)


_ORDERS: tuple[Callable[[Block], tuple[int, int]], ...] = (
    lambda block: (-block.size, block.first),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (block.size * (block.first - block.last - 1), block.first),
    lambda block: (block.first, -block.size),
    lambda block: (-block.last, -block.size),
)


def plan(blocks: Sequence[Block]) -> list[int]:
    """Offsets at which blocks that are alive together do not overlap: the best of a few greedy orders."""
    good_enough = peak(blocks) * 1.05
    attempts = []
    for order in _ORDERS:
        attempts.append(_first_fit(blocks, order))
        if extent(blocks, attempts[-1]) <= good_enough:
            break
    return min(attempts, key=lambda offsets: extent(blocks, offsets))


def _first_fit(blocks: Sequence[Block], order: Callable[[Block], tuple[int, int]]) -> list[int]:
    table = np.array(blocks, np.int64).reshape(-1, 3)
    offsets = np.full(len(blocks), -1, np.int64)
    for index in sorted(range(len(blocks)), key=lambda i: order(blocks[i])):
        size, first, last = blocks[index]
        rivals = np.flatnonzero((offsets >= 0) & (table[:, 1] <= last) & (table[:, 2] >= first))
        rivals = rivals[np.argsort(offsets[rivals])]
        free = np.maximum.accumulate(np.append(0, offsets[rivals] + table[rivals, 0]))  # from here, before each rival
        offsets[index] = free[np.argmax(np.append(offsets[rivals] - free[:-1] >= size, True))]
    return offsets.tolist()
