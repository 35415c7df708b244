"""The ways to tile a convolution on a GPU, and an estimate of each one's time."""

from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.target import Capabilities, Target

_RESERVED_BYTES = 64  # local memory that the entry point needs for itself
_MAX_WEIGHT_ROUNDS = 8  # vectors of weights that a work-item holds in registers


class Problem(NamedTuple):
    """All that the choice depends on. Work is counted in instructions for one vector."""

    rows: int
    outputs: int
    groups: int
    words: int  # K, the length of the reduction
    mma: bool
    load_bytes: int  # of one vector of input
    load_work: float
    load_batch: int
    store_width: int
    store_work: float
    weight_work: float = 0  # for 16 bytes of weights that are not packed beforehand


class Tiling(NamedTuple):
    """Workers in three directions, the fragments or elements of each, and the words in a chunk (see `tiled.cl`).

    The methods also work on a tiling whose fields are arrays.
    """

    down: Any
    across: Any
    split: Any
    tm: Any
    tn: Any
    bk: Any

    def __str__(self) -> str:
        return "x".join(map(str, self))

    def block(self, mma: bool) -> tuple[Any, Any]:
        return self.down * self.tm * (16 if mma else 1), self.across * self.tn * (8 if mma else 1)

    def pitches(self, mma: bool) -> tuple[Any, Any]:
        """Words from row to row of the operands and the accumulators, such that neighbouring rows hit other banks."""
        unit = 8 if mma else 4
        return (self.bk // unit | 1) * unit, (-(-self.block(mma)[1] // unit) | 1) * unit

    def local_bytes(self, mma: bool) -> Any:
        (bm, bn), (pitch, out_pitch) = self.block(mma), self.pitches(mma)
        return 4 * np.maximum((bm + bn) * pitch, self.split * bm * out_pitch)


@cache
def _shapes(mma: bool, group_size: int) -> np.ndarray:
    workers = group_size // 32 if mma else group_size
    counts = [n for n in (1, 2, 4, 8, 16, 32, 64, 128) if n <= workers]
    tiles = (
        product((1, 2), (1, 2, 3, 4, 6))
        if mma
        else [(1, 1), (1, 2), (2, 2), (2, 3), (2, 4), (4, 2), (4, 3), (4, 4), (8, 4), *product((3, 5, 6), (2, 3, 4))]
    )
    splits = [n for n in counts if n <= 32]
    teams = [team for team in product(counts, counts, splits) if workers // 8 <= team[0] * team[1] * team[2] <= workers]
    return np.array([(*team, *tile) for tile in tiles for team in teams]).T


@lru_cache(maxsize=4096)
def ranked(problem: Problem, caps: Capabilities, batch: int, count: int) -> list[tuple[float, Tiling]]:
    """The `count` best tilings that fit the device, each with its estimated microseconds."""
    mma, group = problem.mma, caps.group_size
    unit = 8 if mma else 4
    t = Tiling(*_shapes(mma, group), bk=0)  # type: ignore[misc]
    bm, bn = t.block(mma)
    room = np.minimum(
        (caps.local_bytes - _RESERVED_BYTES) // 4 // (bm + bn) - unit, _MAX_WEIGHT_ROUNDS * 4 * group // bn
    )
    units = -(-problem.words // unit)
    chunks = -(-units // np.maximum(room // unit, 1))
    t = t._replace(bk=-(-units // chunks) * unit)
    fits = (t.local_bytes(mma) <= caps.local_bytes - _RESERVED_BYTES) & (bn % problem.store_width == 0)
    fits &= t.split * unit <= t.bk
    times = np.where(fits, _time(problem, t, chunks, Target(caps, batch)), np.inf)
    best = [i for i in np.argsort(times, kind="stable")[:count] if fits[i]]
    return [(float(times[i]), Tiling(*(int(column[i]) for column in t))) for i in best]


def _time(problem: Problem, t: Tiling, chunks: np.ndarray, target: Target) -> np.ndarray:
    """The factors are cycles, fitted by least squares to 1,400 timed steps of image models on an H200."""
    mma, group = problem.mma, target.caps.group_size
    bm, bn = t.block(mma)
    tiles = np.ceil(problem.rows / bm) * np.ceil(problem.outputs / bn) * problem.groups
    rows, outputs = np.minimum(bm, problem.rows), np.minimum(bn, problem.outputs)

    slots = np.ceil(bm * t.bk * 4 / problem.load_bytes / group)
    loads = rows * np.minimum(t.bk, problem.words) * 4 / problem.load_bytes
    staging = (
        11 * slots + (2.4 if mma else 3.7) * loads / 256 * problem.load_work + (32 * rows + 22 * outputs) * t.bk / 256
    )

    staging += 3 * outputs * t.bk / 4 / 256 * problem.weight_work

    warps = np.ceil(t.down * t.across * t.split / (1 if mma else 32))
    steps = np.ceil(t.bk / (t.split * (8 if mma else 4)))
    products, reads = np.ceil(warps / 4) * t.tm * t.tn, warps * (t.tm * (2 if mma else 1) + t.tn)
    arithmetic = steps * (17 * products + 3.6 * reads if mma else 6.4 * products + 1.2 * reads)

    stores = np.ceil(bm * bn / problem.store_width / group)
    storing = (3.8 * rows * outputs / problem.store_width * problem.store_work + 28 * t.split * bm * bn) / 256

    busy = chunks * (staging + arithmetic) + storing + (40 if mma else 500)
    waiting = chunks * (400 + 4.3 * np.ceil(loads / group) * problem.load_work + 5 * steps)
    return cost.gpu_time(target, tiles, busy, waiting + stores * (1.9 * problem.store_work + 67 * (stores > 2)))
