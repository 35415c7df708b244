"""Float softmax, norms and integer reductions of rows on a CPU device: a tile is some whole rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.reduce.fold import Fold
from tflrun.kernels.reduce.norm import Norm
from tflrun.kernels.reduce.softmax import Softmax
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target

_TILE_ELEMENTS = 4096


def _tiling(main: Value, target: Target) -> tuple[int, int, dict[str, int | str]]:
    """The number of tiles, the width of loads and stores, and the defines that describe them."""
    rows, span = main.size // main.columns, ceil_div(_TILE_ELEMENTS, main.columns)
    width = min(common_width(main.columns), target.caps.vector_width)
    return ceil_div(rows, span), width, {"ROWS": rows, "COLUMNS": main.columns, "SPAN": span}


def _time(kernel: Kernel, target: Target, reads: int, row_cycles: float) -> float:
    main, (tiles, width, _) = kernel.main, _tiling(kernel.main, target)
    moving = reads * cost.cpu_cycles(main.inputs[0], width) + cost.cpu_cycles(kernel.epilogue(target), width)
    return cost.cpu_time(target, tiles, main.size / tiles * (moving / width + row_cycles / main.columns))


@dataclass(frozen=True, eq=False)
class VectorSoftmax(Kernel):
    main: Softmax

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        fits = 4 * main.columns + 128 <= target.caps.local_bytes
        if isinstance(main, Softmax) and main.exponentials is None and target.caps.cpu and fits:
            yield cls(value, output, main)

    def cost(self, target: Target) -> float:
        return _time(self, target, 1, 60 + 25 * ceil_div(self.main.columns, target.caps.vector_width))

    def body(self, target: Target) -> Body:
        main, lanes, (tiles, width, defines) = self.main, target.caps.vector_width, _tiling(self.main, target)
        defines |= {"LANES": lanes, "LANE_NUMBERS": f"(int{lanes}){tuple(range(lanes))}"}
        loads, scalars = {"x": Load(main.inputs[0], width, main.columns)}, {"beta": np.float32(main.beta)}
        code = Code(source("reduce/vector_softmax"), defines, loads, scalars=scalars)
        return Body(code, tiles, width, main.columns, 4 * (main.columns + lanes))


@dataclass(frozen=True, eq=False)
class VectorNorm(Kernel):
    main: Norm

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Norm) and target.caps.cpu:
            yield cls(value, output, main)

    def cost(self, target: Target) -> float:
        return _time(self, target, 2 + self.main.centred, 40)

    def body(self, target: Target) -> Body:
        main, (tiles, width, defines) = self.main, _tiling(self.main, target)
        loads, scalars = {"x": Load(main.inputs[0], width, main.columns)}, {"epsilon": np.float32(main.epsilon)}
        code = Code(source("reduce/vector_norm"), defines | {"CENTRED": main.centred}, loads, scalars=scalars)
        return Body(code, tiles, width, main.columns)


@dataclass(frozen=True, eq=False)
class VectorFold(Kernel):
    """Floats keep the plain loop, whose order is LiteRT's for short rows. So does uint64, which may hold doubles."""

    main: Fold

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, Fold) or not target.caps.cpu or main.dtype.kind not in "iu" or main.dtype == np.uint64:
            return
        if main.is_anchor and main.columns == 1 and main.length % 4 == 0:
            yield cls(value, output, main)

    @property
    def _rows(self) -> Value:
        return self.main.inputs[0].reshape((self.main.size, self.main.length))

    def cost(self, target: Target) -> float:
        rows, (tiles, width, _) = self._rows, _tiling(self._rows, target)
        row = rows.columns / width * (cost.cpu_cycles(rows, width) + 2) + cost.cpu_cycles(self.epilogue(target), 1) + 20
        return cost.cpu_time(target, tiles, self.main.size / tiles * row)

    def body(self, target: Target) -> Body:
        main, (tiles, width, defines) = self.main, _tiling(self._rows, target)
        defines |= {"XV": width, "COMBINE": main.combine}
        code = Code(source("reduce/vector_fold"), defines, {"x": main.load(width)}, scalars={"initial": main.initial})
        return Body(code, tiles, 1, 1)
