"""A convolution whose warps keep their patches in registers and store straight to global memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import NamedTuple, Self

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Produced, Value, View, source
from tflrun.kernels.gemm import operand
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.gemm.stationary.warp import Reduction, Warp, reduction
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Capabilities, Target

_SECTOR_BYTES = 32  # of the L2 cache
_PARTIAL_STORE_WORK = 40  # a store that fills only a part of its sectors takes as long as so many instructions


class _Problem(NamedTuple):
    rows: int
    outputs: int
    repeats: int
    store_work: tuple[tuple[int, float], ...]  # for each length of a run


def _problem(value: Value, conv: Convolution, target: Target) -> _Problem:
    samples, size = operand.samples(conv, target), min(value.dtype.itemsize, 2 if target.half else 4)
    epilogue = value.substitute(lambda node: Produced(conv.shape, conv.dtype, ()) if node is conv else None)
    stores = tuple(
        (
            run,
            epilogue.work(run) * 0.6
            + run
            + 4
            + _PARTIAL_STORE_WORK * (4 * run * size < min(_SECTOR_BYTES, conv.outputs)),
        )
        for run in (8, 4, 2)
        if conv.outputs % run == 0
    )
    return _Problem(conv.rows * samples, conv.outputs, target.batch // samples, stores)


@lru_cache(maxsize=4096)
def _ranked(p: _Problem, k: Reduction, caps: Capabilities) -> list[tuple[float, int, int, int]]:
    """Microseconds, row fragments, run and parts of each variant that fits the registers, the fastest first."""
    found = []
    for tm, (run, store_work), parts in product((1, 2), p.store_work, (1, 2, 3, 4, 6, 8)):
        warp = Warp(tm, run, ceil_div(p.outputs, 4 * run * parts))
        if warp.fits(k) and (parts - 1) * warp.chunks * 4 * run < p.outputs:
            tiles = ceil_div(ceil_div(p.rows, 16 * tm) * parts, caps.group_size // 32) * p.repeats
            waiting = cost.TRIP_CYCLES + warp.chunks * 150
            found.append((cost.issue_time(caps, tiles, warp.work(k, store_work), waiting), tm, run, parts))
    return sorted(found)


@dataclass(frozen=True, eq=False)
class StationaryConv(Kernel):
    """Each warp has `tm` fragments of 16 rows, and one of `parts` ranges of the output channels."""

    main: Convolution
    tm: int
    run: int
    parts: int
    estimate: float = field(repr=False)

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if target.throughput and isinstance(main, Convolution) and (k := reduction(main, target)):
            for time, tm, run, parts in _ranked(_problem(value, main, target), k, target.caps)[:count]:
                yield cls(value, output, main, tm, run, parts, time)

    def cost(self, target: Target) -> float:
        return self.estimate

    def epilogue(self, target: Target) -> Value:
        return self.around(self.main.biased(self.main.offset_bias()))

    def body(self, target: Target) -> Body:
        conv, rows = self.main, self.main.rows * operand.samples(self.main, target)
        warp, warps = (
            Warp(self.tm, self.run, ceil_div(conv.outputs, 4 * self.run * self.parts)),
            target.caps.group_size // 32,
        )
        tiles, chunks = ceil_div(ceil_div(rows, 16 * self.tm) * self.parts, warps), warp.chunks * self.parts
        whole = tiles * warps * 16 * self.tm == rows * self.parts and chunks * 4 * self.run == conv.outputs
        code = warp.code(conv, target, Code(source("gemm/stationary/kernel"), {"PARTS": self.parts}), chunks, whole)
        return Body(code, tiles, self.run, conv.columns, whole_batch=rows > conv.rows)
