"""A few rows times a large constant matrix on a GPU, at the speed at which memory delivers the matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from tflrun.kernels import cost
from tflrun.kernels.base import Body, Kernel
from tflrun.kernels.codegen.emitter import undefining
from tflrun.kernels.expr import Code, Load, Value, View, source
from tflrun.kernels.strides import ceil_div
from tflrun.kernels.target import Target

MOST_ROWS = 4
UPCOMING = 3  # stretches of later weights that a step can prefetch
_LOADS = 8  # vectors of 16 bytes that a work-item holds of a pass, once they are unpacked
_LEAST_LANES = 8  # together they read a whole cache line
_MOST_PASSES = 8
_PASSES_IN_FLIGHT = 2  # on their way to the registers of a work-group that has a compute unit to itself
_PASSES_AHEAD = 2  # that are on their way to the L2 cache. More could push each other out before they are used.
_HELD = 16  # vectors of the input and its gain that a work-item has registers for
_BYTES_PER_US = 22_000  # of memory bandwidth, for each compute unit


class Format(NamedTuple):
    """How weights are stored, and what becomes of the input before it meets them."""

    bits: int  # 4 or 8 for signed integers, which have scales; 16 or 32 for floats
    block: int = 0  # weights of a row that share a scale, if not all do
    quantizes: bool = False  # each row of the input to int8, as `ops.linear.hybrid` does
    asymmetric: bool = False


@dataclass(frozen=True, eq=False)
class MatrixVector(Value):
    """x [rows, depth] times the transpose of weights [units, depth], in float32.

    The inputs are x; its gain [depth] if there is an `epsilon`, for an RMS norm that comes first; and then the
    weights' bytes and any scales. If it is `paired`, a second matrix follows, and an element is an int64 of two floats.
    """

    format: Format
    epsilon: float | None = None
    paired: bool = False
    concurrent: int = 0  # rows of weights of other products that can start at the same time

    @property
    def is_anchor(self) -> bool:
        return True

    @property
    def rows(self) -> int:
        return self.size // self.columns

    @property
    def depth(self) -> int:
        return self.inputs[0].columns

    @property
    def vectors(self) -> int:
        """Of 16 bytes, in a row of weights."""
        return self.depth * self.format.bits // 128

    @property
    def prologue(self) -> tuple[Value, ...]:
        """x and any gain."""
        return self.inputs[: 1 + (self.epsilon is not None)]

    @property
    def stored(self) -> tuple[Value, ...]:
        return self.inputs[len(self.prologue) :]

    @property
    def weight_rows(self) -> int:
        return self.columns << self.paired

    def normalizing(self, x: Value, gain: Value, epsilon: float) -> Self:
        return replace(self, inputs=(x.reshape((self.rows, self.depth)), gain, *self.stored), epsilon=epsilon)

    def beside(self, other: Self) -> Self:
        return replace(self, dtype=np.dtype(np.int64), inputs=(*self.inputs, *other.stored), paired=True)

    def own_work(self, width: int) -> float:
        return self.depth


@dataclass(frozen=True, eq=False)
class Gemv(Kernel):
    """In each of a tile's `passes`, every `lanes` work-items read one row of weights."""

    main: MatrixVector
    lanes: int
    passes: int
    upcoming: tuple[View, ...] | None = field(default=None, repr=False)  # bytes that it prefetches for later steps

    @classmethod
    def candidates(cls, value: Value, output: View, main: Value, target: Target, count: int) -> Iterator[Self]:
        if not isinstance(main, MatrixVector):
            return
        group, units = target.caps.group_size, target.caps.compute_units
        words = main.vectors * (8 // main.format.bits if main.format.quantizes else 1)
        lanes = max(1 << (ceil_div(words, _LOADS) - 1).bit_length(), _LEAST_LANES)
        held = ceil_div(main.depth, 4 * group) * len(main.prologue)
        if group < 32 or lanes << main.paired > group or held > _HELD:
            return
        total = ceil_div(main.weight_rows + main.concurrent, group // lanes) * target.batch
        for most in range(min(_MOST_PASSES, lanes // main.rows), 0, -1):
            kernel = cls(value, output, main, lanes, ceil_div(total, units * ceil_div(total, units * most)))
            if kernel._local_bytes(target) + 64 <= target.caps.local_bytes:
                yield kernel
                return

    @classmethod
    def can_run(cls, product: MatrixVector, target: Target) -> bool:
        return any(cls.candidates(product, View.empty(product.shape, product.dtype), product, target, 1))

    def tiles(self, target: Target) -> int:
        return ceil_div(self.main.weight_rows, target.caps.group_size // self.lanes * self.passes)

    def _sums_bytes(self, target: Target) -> int:
        return 4 * target.caps.group_size * max(self.main.rows * self.passes, 4)

    def _local_bytes(self, target: Target) -> int:
        input_bytes = self.main.rows * self.main.depth * (1 if self.main.format.quantizes else 4)
        return self._sums_bytes(target) + input_bytes + 8 * MOST_ROWS

    def cost(self, target: Target) -> float:
        product, tiles = self.main, self.tiles(target)
        pieces = product.rows * ceil_div(product.depth, 4 * target.caps.group_size)
        busy = 2 * (pieces * (product.inputs[0].work(4) + 60) + self.epilogue(target).work(1))
        streaming = 16 * product.vectors * product.weight_rows * target.batch
        streaming_us = streaming / (_BYTES_PER_US * target.caps.compute_units)
        return float(cost.gpu_time(target, tiles, busy, product.rows * 2 * cost.TRIP_CYCLES)) + streaming_us

    def body(self, target: Target) -> Body:
        product, form, tiles = self.main, self.main.format, self.tiles(target)
        stored = [view for view in product.stored if isinstance(view, View)]
        names = ("weights", "scales")[: len(stored) >> product.paired]
        pointers = dict(zip((*names, *(f"other_{name}" for name in names)), stored))
        defines = {
            **{name.upper(): item for name, item in form._asdict().items()},
            "ROWS": product.rows,
            "DEPTH": product.depth,
            "UNITS": product.columns,
            "MATRICES": 1 + product.paired,
            "NORMALIZES": product.epsilon is not None,
            "HALF_SCALES": stored[-1].dtype == np.float16,
            "LANES": self.lanes,
            "PASSES": self.passes,
            "TILES": tiles,
            "SLOTS": target.slots,
            "UPCOMING": self.upcoming is not None,
            "IN_FLIGHT": _PASSES_IN_FLIGHT if target.caps.groups_per_unit == 1 else 1,
            "AHEAD": _PASSES_AHEAD,
            "SUMS_VECTORS": self._sums_bytes(target) // 16,
        }
        loads = {name: Load(x, 4, product.depth) for name, x in zip(("x", "gain"), product.prologue)}
        scalars: dict[str, np.generic] = {} if product.epsilon is None else {"epsilon": np.float32(product.epsilon)}
        for i in range(0 if self.upcoming is None else UPCOMING):
            stretch = (self.upcoming or ())[i:]  # an unused one has no length, so that all layers have one body
            length = stretch[0].size if stretch else 0
            pointers[f"upcoming{i}"] = stretch[0] if stretch else View.of(stored[0].storage, (1,), np.uint8)
            scalars |= {f"length{i}": np.int32(length), f"share{i}": np.int32(128 * ceil_div(length, 128 * tiles))}
        text, helpers = source("gemm/gemv/tile"), source("gemm/gemv/parts")
        code = Code(text + undefining(helpers + text), defines, loads, pointers, scalars, helpers=helpers)
        return Body(code, tiles, 1, product.columns, self._local_bytes(target), exclusive=self.upcoming is not None)
