"""The ways to tile the pipelined matrix product, and an estimate of each one's time."""

from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.target import Capabilities

WGMMA, MMA, PORTABLE = "wgmma", "mma", "portable"
_MOST_AHEAD = 6
_RESERVED_BYTES = 64  # of local memory, for the launch around a body
_WARPS = {  # warps down a tile, and each warp's fragments down and across
    WGMMA: [
        *product([4], [1], (1, 2, 3, 4, 6, 8, 12, 16)),
        *product([8], [1], (2, 3, 4, 6, 8, 12, 16, 24, 32)),
        *product([8], [2], (4, 8, 12, 16)),
    ],
    MMA: [(2, 2, 2), (4, 1, 2), (4, 2, 2), (2, 2, 4), (4, 2, 4), (4, 2, 6), (2, 4, 4), (4, 4, 4), (2, 4, 8)],
    PORTABLE: [(2, 2, 2), (4, 2, 2), (2, 2, 4), (4, 2, 4), (2, 4, 4)],
}


class Problem(NamedTuple):
    """All that the choice depends on. Work is counted in instructions for one piece, or for one stored element."""

    rows: int  # of all samples that share the weights
    outputs: int
    repeats: int  # groups, times the samples that have weights of their own
    depth_bytes: int
    item_size: int
    inner: str
    terms: int  # 3 for split factors
    rounds: bool  # whether floats become tf32 in local memory
    patch_work: float
    weight_work: float
    blocking: bool  # whether some loads go through registers
    store_work: float
    store_bytes: float  # that the epilogue moves for one element
    may_split: bool  # split-K has one set of counters, so the samples must share their tiles
    block: int  # weights of a row that share a scale, if the inner product applies it


class Tiling(NamedTuple):
    """See layout.cl and mainloop.cl. The methods also work on a tiling whose fields are arrays."""

    down: Any
    tm: Any
    tn: Any
    pieces: Any
    split_k: Any
    exclusive: Any  # whether a work-group takes all of a compute unit's registers and local memory

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @property
    def bm(self) -> Any:
        return self.down * self.tm * 16

    @property
    def bn(self) -> Any:
        return 8 // self.down * self.tn * 8

    @property
    def out_pitch(self) -> Any:
        """Words from row to row of the staged results, such that the pairs of four rows hit different banks."""
        return self.bn | 8

    def chunks(self, problem: Problem) -> Any:
        return -(-problem.depth_bytes // (16 * self.pieces * self.split_k))

    def tiles(self, problem: Problem) -> Any:
        return -(-problem.rows // self.bm) * -(-problem.outputs // self.bn) * self.split_k * problem.repeats

    def pipeline(self, problem: Problem, caps: Capabilities) -> "Pipeline":
        chunks = self.chunks(problem)
        stage = (self.bm + self.bn + self.bn // 8 * bool(problem.block)) * self.pieces * 16
        large = np.where(self.exclusive, caps.large_local_bytes, caps.large_local_bytes // 2 - 1024)
        alignment, lows = 1024 * (problem.inner == WGMMA), 2 * stage * (problem.terms > 1)
        room = np.maximum(large, caps.local_bytes) - _RESERVED_BYTES - alignment
        fitting = np.minimum((room - lows) // stage, _MOST_AHEAD + 2 if caps.mma and caps.ptx else 2)
        overlaps = (problem.inner == WGMMA) & (problem.terms == 1) & (fitting >= 4) & (chunks > 2)
        ahead = np.minimum(np.where(fitting >= chunks, chunks, fitting - 1 - overlaps), _MOST_AHEAD)
        stages = np.minimum(ahead + 1 + overlaps, chunks)
        pass_rows = np.where(4 * self.bm * self.out_pitch <= room, self.bm, self.down * 16)
        size = np.maximum(np.maximum(stages * stage + lows, 4 * pass_rows * self.out_pitch), 4 * self.bm * self.pieces)
        return Pipeline(stages, np.where(size <= room, ahead, 0), overlaps, pass_rows, size + alignment)


class Pipeline(NamedTuple):
    """What local memory has room for. `ahead` is not positive if the tile does not fit."""

    stages: Any
    ahead: Any
    overlaps: Any  # whether a chunk's products may still be running when the next ones are issued
    pass_rows: Any
    local_bytes: Any


@cache
def _tilings(inner: str, splits: bool, large: bool) -> Tiling:
    options = product(_WARPS[inner], (8, 4), (1, 2, 3, 4, 6, 8) if splits else (1,), (0, 1) if large else (0,))
    return Tiling(*np.array([(*warps, *rest) for warps, *rest in options]).T)


@lru_cache(maxsize=4096)
def ranked(problem: Problem, caps: Capabilities, count: int) -> list[tuple[float, Tiling]]:
    """The `count` best tilings that fit the device, each with its estimated microseconds."""
    t = _tilings(problem.inner, caps.ptx and caps.mma and problem.may_split, caps.large_local_bytes > 0)
    pipeline, chunks = t.pipeline(problem, caps), t.chunks(problem)
    times = _time(problem, t, pipeline, caps)
    accumulators = 4 * t.tm * t.tn * (2 if problem.terms > 1 else 1)
    fits = (pipeline.ahead > 0) & (accumulators <= np.where(t.exclusive, 128, 64))
    fits &= (t.split_k == 1) | (((t.split_k - 1) * chunks * 16 * t.pieces < problem.depth_bytes) & (accumulators <= 64))
    fits &= (t.pieces == 8) | (problem.inner != WGMMA) | (problem.depth_bytes < 512)
    fits &= cost.may_run(caps, t.exclusive, times)
    best = [i for i in np.argsort(np.where(fits, times, np.inf), kind="stable")[:count] if fits[i]]
    return [(float(times[i]), Tiling(*(int(column[i]) for column in t))) for i in best]


def _time(problem: Problem, t: Tiling, pipeline: Pipeline, caps: Capabilities) -> np.ndarray:
    """In cycles of a compute unit, a chunk takes as long as the busiest of its tensor cores, local memory and L2."""
    p, row_bytes, tiles, chunks = problem, 16 * t.pieces, t.tiles(problem), t.chunks(problem)
    turns = np.ceil(tiles / caps.compute_units)
    resident = np.minimum(turns, np.where(t.exclusive, 1, 2))
    rows, outputs = p.rows / np.ceil(p.rows / t.bm), p.outputs / np.ceil(p.outputs / t.bn)

    rate = {
        WGMMA: 4096,
        MMA: 1500 if p.block else 2400,  # scaling takes two instructions for each accumulator
        PORTABLE: 90 * (p.item_size if p.item_size > 1 else 2 if caps.ptx or caps.integer_dot else 0.5),
    }[p.inner]
    products = p.terms * t.bm * t.bn * row_bytes / rate
    read = t.bm * (8 // t.down) + t.bn * (t.bm // 64 if p.inner == WGMMA else t.down)
    local = (p.terms * read + (t.bm + t.bn) * (1 + 2.5 * p.rounds)) * row_bytes / 128
    issue = (t.bm * p.patch_work + t.bn * p.weight_work) * t.pieces / (40 if p.blocking else 100)
    fetched = (rows + outputs) * row_bytes / np.minimum(48, 5000 / np.minimum(tiles, caps.compute_units))
    busy = np.maximum(
        np.maximum(products, local) + issue * (0.3 if p.inner == WGMMA else 1), np.maximum(fetched, issue)
    )
    latency = np.maximum(800 / np.maximum(pipeline.ahead, 1), 150 + 200 * p.rounds) + (800 + issue) * p.blocking

    storing = t.bm * t.bn / 16 + rows * outputs * np.maximum(p.store_work / 90, p.store_bytes / 30)
    reducing = (t.split_k > 1) * (1600 + (t.split_k + 1) * t.bm * t.bn / 10)
    alone = 1500 + chunks * np.maximum(busy + 60, latency) + storing + 500 + reducing
    cycles = np.maximum(np.ceil(turns / resident) * alone, turns * (chunks * busy + 0.6 * storing) + 1500)
    return np.ceil(turns / resident) * cost.STEP_US + cycles / cost.GPU_CYCLES_PER_US
