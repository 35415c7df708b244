"""Moving whole pixels by tables: space to batch, batch to space and nearest-neighbour resize."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tflrun.core.ir import Shape
from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import word_type
from tflrun.kernels.expr import Code, Load, Value, View, constant, source
from tflrun.kernels.strides import ceil_div, common_width
from tflrun.kernels.target import Target


@dataclass(frozen=True, eq=False)
class Remap(Value):
    """Pixel i of line j of [..., width, channels] starts at element starts[j] + shifts[j] + offsets[i] of the input.

    With a `limit`, it is `fill` instead where starts[j] < 0 or shifts[j] + offsets[i] is not in [0, limit).
    """

    starts: np.ndarray
    shifts: np.ndarray
    offsets: np.ndarray
    limit: int
    fill: np.generic

    @classmethod
    def of(
        cls,
        x: Value,
        shape: Shape,
        starts: ArrayLike,
        offsets: np.ndarray,
        shifts: ArrayLike = 0,
        limit: int = 0,
        fill: np.generic | None = None,
    ) -> Self:
        starts, shifts = (np.broadcast_to(table, shape[:-2]).ravel() for table in (starts, shifts))
        return cls(shape, x.dtype, (x,), starts, shifts, offsets, limit, x.dtype.type(0) if fill is None else fill)

    @property
    def line(self) -> int:
        """Elements in a line."""
        return self.shape[-2] * self.columns

    @cached_property
    def sweep(self) -> tuple[View, int]:
        """Entries (start, shift, line, 0) in the order of the input, and how many equal lines each stands for."""
        table = np.stack([self.starts, self.shifts, np.arange(len(self.starts)), np.zeros_like(self.starts)], axis=1)
        changes = np.flatnonzero(np.diff(table[:, :2], axis=0).any(axis=1)) + 1
        copies = next(n for n in (4, 3, 2, 1) if len(table) % n == 0 and not (changes % n).any())
        table = table[::copies]
        return constant(table[np.argsort(table[:, 0], kind="stable")], np.int32), copies

    def code(self, width: int, columns: int, target: Target) -> Code:
        x, lines = self.inputs[0], constant(np.stack([self.starts, self.shifts], axis=1), np.int32)
        text = """const int2 line = lines(DIV(row, WIDTH), 0);
const int offset = line.y + offsets[MOD(row, WIDTH)];
if (LIMIT && (line.x < 0 || !WITHIN(offset, LIMIT))) return (VEC(T))fill;
return x(0, line.x + offset + col);"""
        loads = {"x": Load(x, width, x.size), "lines": Load(lines, 2, 2)}
        defines = {"WIDTH": self.shape[-2], "LIMIT": self.limit}
        return Code(text, defines, loads, {"offsets": constant(self.offsets, np.int32)}, {"fill": self.fill})

    def own_work(self, width: int) -> float:
        return 40 + self.inputs[0].work(width)


def lanes_of(main: Value, line: int, bytes_wanted: int) -> tuple[int, int]:
    """Elements of a pixel that can be read together, and elements of a line that a work-item stores together."""
    size = main.dtype.itemsize
    unit = min(common_width(main.columns), 16 // size)
    return unit, max(unit, min(common_width(line), bytes_wanted // size))


def piece_defines(dtype: np.dtype, width: int, unit: int) -> dict[str, int | str]:
    """For a body that reads `unit` elements at a time into `pieces` and stores the `width` of them all."""
    pieces = ", ".join(f"AS(CAT(T, UN), pieces[{i}])" for i in range(width // unit))
    return {
        "UNIT": unit,
        "UN": unit if unit > 1 else "",
        "PIECE": word_type(dtype, unit),
        "JOINED": f"(VEC(T))({pieces})",
    }


@dataclass(frozen=True, eq=False)
class RemapColumns(Kernel):
    """For a GPU: a work-item looks its columns up once and moves them for `depth` lines."""

    main: Remap
    unit: int
    width: int
    depth: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Remap) and not target.caps.cpu:
            unit, width = lanes_of(main, main.line, 8 * min(main.dtype.itemsize, 2))
            depth = 2 if width * main.dtype.itemsize == 16 else 4 if main.dtype.itemsize > 1 else 8
            yield cls(value, output, main, unit, width, min(depth, main.sweep[0].shape[0]))

    def _tiles(self, target: Target) -> int:
        groups = ceil_div(self.main.sweep[0].shape[0], self.depth)
        return ceil_div(groups * (self.main.line // self.width), target.caps.group_size)

    def cost(self, target: Target) -> float:
        loading = self.main.inputs[0].work(self.unit) * self.width / self.unit
        work = 20 + self.depth * (loading + 4 + self.main.sweep[1] * self.epilogue(target).work(self.width))
        return cost.streaming_time(target, self._tiles(target), work)

    def body(self, target: Target) -> Body:
        main, x = self.main, self.main.inputs[0]
        lines, copies = main.sweep
        defines: dict[str, int | str] = {
            "LINES": lines.shape[0],
            "COPIES": copies,
            "LINE": main.line,
            "LIMIT": main.limit,
        }
        defines |= {"CHANNELS": main.columns, "DEPTH": self.depth} | piece_defines(main.dtype, self.width, self.unit)
        loads = {"x": Load(x, self.unit, x.size), "lines": Load(lines, 4, 4)}
        pointers = {"offsets": constant(main.offsets, np.int32)}
        code = Code(source("spatial/remap_columns"), defines, loads, pointers, {"fill": main.fill})
        return Body(code, self._tiles(target), self.width, main.line)


@dataclass(frozen=True, eq=False)
class RemapLines(Kernel):
    """For a CPU: a work-item moves whole lines, each pixel in vectors of `chunk` bytes."""

    main: Remap
    chunk: int

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if isinstance(main, Remap) and target.caps.cpu:
            pixel = main.columns * main.dtype.itemsize
            kernel = cls(value, output, main, min(1 << pixel.bit_length() - 1, 16))
            if kernel.direct:
                yield kernel

    @property
    def _depth(self) -> int:
        return ceil_div(1 << 16, self.main.line * self.main.dtype.itemsize)

    def cost(self, target: Target) -> float:
        lines = len(self.main.starts)
        moves = min(self._depth, lines) * self.main.line * self.main.dtype.itemsize / self.chunk
        return cost.cpu_time(target, ceil_div(lines, self._depth), moves)

    def body(self, target: Target) -> Body:
        main, x = self.main, self.main.inputs[0]
        assert isinstance(x, View)
        lines, copies = main.sweep
        depth = ceil_div(self._depth, copies)
        defines = {"LINES": lines.shape[0], "COPIES": copies, "WIDTH": main.shape[-2], "LIMIT": main.limit}
        defines |= {"CHANNELS": main.columns, "DEPTH": depth, "CHUNK": self.chunk}
        pointers = {"input": x, "output": self.output, "offsets": constant(main.offsets, np.int32)}
        code = Code(source("spatial/remap_lines"), defines, {"lines": Load(lines, 4, 4)}, pointers, {"fill": main.fill})
        return Body(code, ceil_div(lines.shape[0], depth), 1, main.columns)
