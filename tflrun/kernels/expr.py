"""Tensors as functions of a position, from which kernels are put together.

Every value is read as `f(row, col)`: `col` runs along its last axis and `row` over all the others. One call gives
a vector of neighbouring elements. A tree of values is one fused computation, with views of memory as its leaves.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.resources import files
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tflrun.core.ir import Shape
from tflrun.core.packing import weights_as_float16
from tflrun.kernels import strides as layout
from tflrun.kernels.target import Target

MAX_ELEMENTS = 2**31 - 1  # kernels count elements in 32 bits


@cache
def source(name: str) -> str:
    """The text of a .cl file of this package."""
    return files("tflrun.kernels").joinpath(f"{name}.cl").read_text(encoding="utf-8")


class Load(NamedTuple):
    """A request to read `value` as rows of `columns` elements, `width` at a time."""

    value: "Value"
    width: int
    columns: int


@dataclass(frozen=True)
class Code:
    """A handwritten function body and the names that it uses.

    Defines are baked into the source. Pointers and scalars arrive at run time, so that equal layers share code.
    """

    text: str
    defines: Mapping[str, int | str | np.dtype] = field(default_factory=dict)
    loads: Mapping[str, Load] = field(default_factory=dict)
    pointers: Mapping[str, "View"] = field(default_factory=dict)
    scalars: Mapping[str, np.generic] = field(default_factory=dict)
    helpers: str = ""  # whole functions that see the same defines and loads
    inner: Load | None = None  # the epilogue of an earlier operation, whose result stays inside the kernel


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    dtype: np.dtype
    inputs: tuple["Value", ...]

    any_columns: ClassVar[bool] = False  # whether `code` can serve rows of another length than the last axis
    row_work: ClassVar[int] = 0  # the part of its work that a loop along a row does only once

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @cached_property
    def is_constant(self) -> bool:
        return all(view.storage.data is not None for view in self.views)

    @property
    def data(self) -> np.ndarray | None:
        """The value's elements, if they are stored in a constant."""
        return None

    @property
    def is_anchor(self) -> bool:
        """Whether this is a fusion anchor: it must be a kernel's main operation, and only an epilogue may follow it."""
        return False

    @property
    def sets_error_flag(self) -> bool:
        """Whether this value's own code can set an error flag."""
        return False

    @property
    def needs_doubles(self) -> bool:
        """Whether this value's own code computes in float64. Moving float64 elements does not."""
        return False

    @property
    def widest(self) -> int:
        """The widest vector that `code` can give; wider reads are put together from several calls."""
        return layout.common_width(self.columns)

    def code(self, width: int, columns: int, target: Target) -> Code:
        """A function body that returns `width` elements from `row` and `col` on."""
        raise NotImplementedError

    def own_work(self, width: int) -> float:
        """Roughly the instructions of one call, with those of its inputs."""
        raise NotImplementedError

    def work(self, width: int) -> float:
        if width not in self._work:
            piece = min(width, self.widest)
            self._work[width] = self.own_work(piece) * width / piece
        return self._work[width]

    @cached_property
    def _work(self) -> dict[int, float]:
        return {}

    def nodes(self) -> Iterator["Value"]:
        """This value and all below it; a value that is used twice comes twice."""
        yield self
        for child in self.inputs:
            yield from child.nodes()

    @cached_property
    def views(self) -> tuple["View", ...]:
        return tuple(dict.fromkeys(view for child in self.inputs for view in child.views))

    def substitute(self, new: Callable[["Value"], "Value | None"]) -> "Value":
        """A tree in which each node for which `new` gives a value is replaced by it. Sharing is kept."""
        return self._substituted(new, {})

    def _substituted(self, new: Callable[["Value"], "Value | None"], done: dict["Value", "Value"]) -> "Value":
        if self not in done:
            replacement = new(self)
            if replacement is None:
                inputs = tuple([child._substituted(new, done) for child in self.inputs])
                replacement = self if inputs == self.inputs else replace(self, inputs=inputs)
            done[self] = replacement
        return done[self]

    def reshape(self, shape: Sequence[int]) -> "Value":
        return self if tuple(shape) == self.shape else Map(tuple(shape), self.dtype, (self,), "x0", cost=0)

    def restride(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Value":
        """Other elements of this value, picked by their positions in row-major order."""
        picked = Reindex(tuple(shape), self.dtype, (self,), tuple(strides), offset)
        return self.reshape(shape) if picked.dense and picked.size == self.size else picked

    def through(self, axes: layout.Axes) -> "Value":
        """`restride` by pairs of a length and a stride."""
        return self.restride([length for length, _ in axes], [stride for _, stride in axes])

    def broadcast(self, shape: Sequence[int]) -> "Value":
        if tuple(shape) == self.shape:
            return self
        own = [0 if n == 1 else step for n, step in zip(self.shape, layout.row_major(self.shape))]
        return self.restride(shape, [0] * (len(shape) - len(own)) + own)

    def transpose(self, order: Sequence[int]) -> "Value":
        steps = layout.row_major(self.shape)
        return self.restride([self.shape[axis] for axis in order], [steps[axis] for axis in order])

    def select(self, ranges: Sequence[range]) -> "Value":
        """The elements whose index on each axis is in that axis's range."""
        steps = layout.row_major(self.shape)
        offset = sum(r.start * step for r, step in zip(ranges, steps))
        return self.restride([len(r) for r in ranges], [r.step * step for r, step in zip(ranges, steps)], offset)

    def slice(self, axis: int, start: int, length: int) -> "Value":
        return self.select([range(start, start + length) if i == axis else range(n) for i, n in enumerate(self.shape)])


@dataclass(frozen=True, eq=False)
class Strided(Value):
    """Elements at `offset` plus the dot product of their index and `strides`."""

    strides: Shape
    offset: int

    any_columns = True

    @cached_property
    def axes(self) -> layout.Axes:
        return layout.collapse(self.shape, self.strides)

    @property
    def dense(self) -> bool:
        return all(step == 1 for _, step in self.axes) and len(self.axes) <= 1

    @property
    def repeats(self) -> bool:
        """Whether neighbouring elements are one and the same."""
        return bool(self.axes) and self.axes[-1][1] == 0

    @property
    def source_size(self) -> int:
        raise NotImplementedError

    @cached_property
    def widest(self) -> int:
        length, step = self.axes[-1] if self.axes else (1, 1)
        if step == 0:
            return layout.common_width(length)
        outer = [stride for _, stride in self.axes[:-1]]
        return layout.common_width(length, self.offset, self.source_size, *outer) if step == 1 else 1


@dataclass(frozen=True, eq=False)
class Reindex(Strided):
    """A strided reading of a computed value."""

    @property
    def source_size(self) -> int:
        return self.inputs[0].size

    def code(self, width: int, columns: int, target: Target) -> Code:
        load = Load(self.inputs[0], 1 if self.repeats else width, self.source_size)
        return Code(f"return (VEC(T))x(0, {self.offset} + {layout.address(self.axes, columns)});", loads={"x": load})

    def own_work(self, width: int) -> float:
        return 4 * len(self.axes) + self.inputs[0].work(1 if self.repeats else width)


@dataclass(frozen=True, eq=False)
class Storage:
    """A stretch of device memory. Each sample of a batch has its own copy, unless it is constant or shared."""

    nbytes: int
    data: np.ndarray | None = None
    is_error_flag: bool = False
    is_counter: bool = False  # kernels change it and leave it as `data` was, so no other step may share it
    as_half: bool = False  # `data` is float32, and becomes float16 as it is uploaded
    is_shared: bool = False  # by the samples of a batch, as an error flag is

    @property
    def sample_pitch(self) -> int:
        """Bytes from one sample's copy to the next."""
        return self.nbytes if self.data is None and not (self.is_error_flag or self.is_shared) else 0


@dataclass(frozen=True, eq=False)
class View(Strided):
    """A strided reading of memory."""

    storage: Storage

    @classmethod
    def of(cls, storage: Storage, shape: Sequence[int], dtype: DTypeLike) -> Self:
        return cls(tuple(shape), np.dtype(dtype), (), layout.row_major(shape), 0, storage)

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DTypeLike) -> Self:
        return cls.of(Storage(math.prod(shape) * np.dtype(dtype).itemsize), shape, dtype)

    @property
    def source_size(self) -> int:
        return self.storage.nbytes // self.dtype.itemsize

    @property
    def whole(self) -> bool:
        """Whether the view covers all of its storage, in order."""
        return self.dense and self.size == self.source_size

    @property
    def views(self) -> tuple["View", ...]:
        return (self,)

    @property
    def data(self) -> np.ndarray | None:
        stored = self.storage.data
        if stored is not None and self.storage.as_half:
            stored = weights_as_float16(stored)
        if stored is None or (self.whole and (stored.shape, stored.dtype) == (self.shape, self.dtype)):
            return stored
        flat = np.ascontiguousarray(stored).reshape(-1).view(self.dtype)[self.offset :]
        return np.lib.stride_tricks.as_strided(flat, self.shape, [s * self.dtype.itemsize for s in self.strides])

    @property
    def key(self) -> Hashable:
        """Equal for views of the same elements in the same shape."""
        return self.storage, self.dtype, self.shape, self.axes, self.offset

    def with_axes(self, axes: layout.Axes) -> Self:
        """Other elements of the same memory, from the same offset on."""
        return replace(self, shape=tuple(length for length, _ in axes), strides=tuple(stride for _, stride in axes))

    def restride(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Value:
        found = layout.compose(self.axes, shape, strides, offset)
        if found is None:
            return Reindex(tuple(shape), self.dtype, (self,), tuple(strides), offset)
        return replace(self, shape=tuple(shape), strides=found[0], offset=self.offset + found[1])

    def reshape(self, shape: Sequence[int]) -> Value:
        if tuple(shape) == self.shape:
            return self
        moved = self.restride(shape, layout.row_major(shape))
        return moved if isinstance(moved, View) else super().reshape(shape)

    def code(self, width: int, columns: int, target: Target) -> Code:
        if target.generic and self.dense:  # the same text for a single row or column too
            return Code("return READ(memory + row * PITCH + col);", {"PITCH": columns}, pointers={"memory": self})
        element = f"memory + {layout.address(self.axes, columns)}"
        text = f"return (VEC(T))*({element});" if self.repeats or width == 1 else f"return READ({element});"
        return Code(text, pointers={"memory": self})

    def own_work(self, width: int) -> float:
        return 1 + 2 * len(self.axes)


def constant(data: ArrayLike, dtype: DTypeLike | None = None) -> View:
    return relaid(np.asarray(data, dtype, order="C"))


def relaid(array: np.ndarray) -> View:
    """A constant that is row-major on the device. The host keeps `array` as it is, such as a view of the file."""
    return View.of(Storage(array.nbytes, array), array.shape, array.dtype)


def data_of(value: Value) -> np.ndarray | None:
    """The elements of a constant that memory holds as they are, and that may therefore be rewritten."""
    return value.data if isinstance(value, View) else None


@dataclass(frozen=True, eq=False)
class Map(Value):
    """A C expression of `x0`, `x1` and so on: the elements at the same row-major position of each input."""

    expression: str
    scalars: Mapping[str, np.generic] = field(default_factory=dict)
    pointers: Mapping[str, View] = field(default_factory=dict)  # lookup tables and error flags
    cost: float = 2
    on_vectors: bool = False  # the expression takes whole vectors, and its result is converted to `dtype`
    doubles: bool = False  # the expression computes in float64

    any_columns = True

    @property
    def needs_doubles(self) -> bool:
        return self.doubles

    @property
    def sets_error_flag(self) -> bool:
        return any(view.storage.is_error_flag for view in self.pointers.values())

    @property
    def widest(self) -> int:
        return layout.MAX_WIDTH

    def own_work(self, width: int) -> float:
        return self.cost * width + sum(child.work(width) for child in dict.fromkeys(self.inputs))

    def reshape(self, shape: Sequence[int]) -> Value:
        return replace(self, shape=tuple(shape))


@dataclass(frozen=True, eq=False)
class Displaced(Map):
    """The top of a step that stores x0 at a position from data: x1 elements beyond where its output view says."""

    expression: str = "(x0)"
    alignment: int = 1  # divides x1


def apply(
    expression: str,
    dtype: DTypeLike,
    *inputs: Value,
    cost: float = 2,
    on_vectors: bool = False,
    doubles: bool = False,
    **names: np.generic | View,
) -> Map:
    """An elementwise expression over inputs that broadcast against each other. `names` are scalars or tables."""
    shape = np.broadcast_shapes(*(value.shape for value in inputs))
    return Map(
        shape,
        np.dtype(dtype),
        tuple(value.broadcast(shape) for value in inputs),
        expression,
        {name: item for name, item in names.items() if not isinstance(item, View)},
        {name: item for name, item in names.items() if isinstance(item, View)},
        cost,
        on_vectors,
        doubles,
    )


@dataclass(frozen=True, eq=False)
class Position(Value):
    """Each element's index along the last axis."""

    widest = 1

    @classmethod
    def along(cls, shape: Shape, axis: int) -> Value:
        line = cls(shape[: axis + 1], np.dtype(np.int32), ())
        return line.reshape(line.shape + (1,) * (len(shape) - axis - 1)).broadcast(shape)

    def code(self, width: int, columns: int, target: Target) -> Code:
        return Code("return col;")

    def own_work(self, width: int) -> float:
        return 0


@dataclass(frozen=True, eq=False)
class Produced(Value):
    """The placeholder in an epilogue for the result of the kernel's main operation."""

    def own_work(self, width: int) -> float:
        return 0


def epilogue_inputs(value: Value) -> list[Value]:
    """The values under the elementwise top of a tree, each once. One of them may be a kernel's main operation."""
    if not isinstance(value, Map):
        return [value]
    return list(dict.fromkeys(found for child in value.inputs for found in epilogue_inputs(child)))
