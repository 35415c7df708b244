"""The headline operators as kernel objects: `validate` without a device, `configure` once, then `run` many times."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from tflrun.compiler.options import Options
from tflrun.core.ir import Shape
from tflrun.errors import InputError, Invalid, require
from tflrun.kernels.expr import MAX_ELEMENTS, Value
from tflrun.kernels.spatial import resize, space_batch
from tflrun.opencl import discovery, driver
from tflrun.opencl.array_kernel import ArrayKernel, Layout
from tflrun.opencl.arrays import allocator, description, is_array
from tflrun.opencl.driver import Queue
from tflrun.ops.elementwise.convert import converted
from tflrun.ops.registry import normal_axis
from tflrun.ops.spatial import batch_to_space_nd, resize_bilinear, resize_nearest_neighbor, space_to_batch_nd, split

_BLENDABLE = tuple(map(np.dtype, ("float32", "float16", "uint8", "int8", "int16")))
_INT32 = np.dtype(np.int32)


def _integers(given: object, name: str) -> Any:
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.array(None)
    require(array.dtype.kind in "iu" or not array.size, f"the {name} must be whole numbers, not {given!r}")
    return array.tolist()


def _lengths(given: object, name: str) -> Shape:
    lengths = _integers(given, name)
    require(np.ndim(lengths) == 1, f"the {name} must be a list of lengths, not {given!r}")
    return tuple(lengths)


@dataclass(frozen=True)
class Operation:
    """An operator with its parameters, for an input of `shape` and `dtype`."""

    shape: Sequence[int]
    dtype: DTypeLike

    def validate(self) -> str | None:
        """Why the operation is refused, or None. It needs no device."""
        try:
            require(min(self._shape, default=0) >= 0, f"the shape {list(self._shape)} has a negative length")
            movable = self._dtype.itemsize in (1, 2, 4, 8) and not self._dtype.hasobject
            require(movable, f"elements must have 1, 2, 4 or 8 bytes, which {self._dtype} does not")
            for shape in (self._shape, *self._infer()):
                require(
                    math.prod(shape) <= MAX_ELEMENTS, f"the shape {list(shape)} has more than {MAX_ELEMENTS} elements"
                )
        except Invalid as error:
            return str(error)
        return None

    @cached_property
    def output_shapes(self) -> list[Shape]:
        if reason := self.validate():
            raise InputError(f"{type(self).__name__}: {reason}")
        return self._infer()

    def configure(self, queue: Queue) -> "Configured":
        """Build its kernels for the device and context of a `pyopencl.CommandQueue`."""
        return Configured(self, queue)

    @cached_property
    def _shape(self) -> Shape:
        return _lengths(self.shape, "shape")

    @cached_property
    def _dtype(self) -> np.dtype:
        try:
            return np.dtype(self.dtype)
        except TypeError:
            raise Invalid(f"{self.dtype!r} is not a type") from None

    @property
    def _element(self) -> np.dtype:
        """The type that kernels see: moved data is only bits."""
        return np.dtype(f"u{self._dtype.itemsize}")

    @property
    def _operator(self) -> str:
        """The name by which `TFLRUN_KERNELS` selects it."""
        raise NotImplementedError

    def _parameter_shapes(self) -> list[Shape]:
        """Of the int32 inputs after the first."""
        return []

    def _infer(self) -> list[Shape]:
        raise NotImplementedError

    def _lower(self, output: int, *inputs: Value) -> Value:
        raise NotImplementedError


class Configured:
    """An operation that is ready to run on any arrays of its shapes.

    Arrays that are strided or start at odd addresses get kernels of their own, built when first met.
    """

    def __init__(self, operation: Operation, queue: Queue) -> None:
        self.operation, self.queue = operation, queue
        self._outputs = [(shape, operation._dtype) for shape in operation.output_shapes]
        self._inputs = [
            (operation._shape, operation._dtype),
            *((shape, _INT32) for shape in operation._parameter_shapes()),
        ]
        device, options = discovery.owner(queue), Options.parse()
        self._device = device.portable if options.portable else device
        self._plain = operation._operator in options.simple
        self._kernels: dict[tuple[int, tuple[Layout, ...]], ArrayKernel] = {}
        self._validated: dict[tuple[Any, ...], list[tuple[int, ArrayKernel]]] = {}  # by the arrays' descriptions
        self._many = isinstance(operation, Split)
        self._elements = [operation._element, *[_INT32] * (len(self._inputs) - 1), operation._element]
        for number, (shape, _) in enumerate(self._outputs):
            if math.prod(shape):
                shapes = [*(shape for shape, _ in self._inputs), shape]
                self._kernel(number, tuple(map(Layout.dense, shapes, self._elements)))

    def _kernel(self, output: int, layouts: tuple[Layout, ...]) -> ArrayKernel:
        if (output, layouts) not in self._kernels:
            build = partial(self.operation._lower, output)
            self._kernels[output, layouts] = ArrayKernel(self._device, self.queue, build, layouts, self._plain)
        return self._kernels[output, layouts]

    @cached_property
    def _allocators(self) -> list[Callable[[], Any]]:
        return [allocator(self.queue, shape, dtype) for shape, dtype in self._outputs]

    def run(self, *inputs: Any, out: Any = None) -> Any:
        """Enqueue it and return `out`, or a new array, without waiting. `Split` takes and gives a list."""
        if len(inputs) != len(self._inputs):
            raise InputError(f"{type(self.operation).__name__} takes {len(self._inputs)} arrays, not {len(inputs)}")
        driver.refuse_after_fork()
        outputs = [new() for new in self._allocators] if out is None else list(out) if self._many else [out]
        try:
            kernels = self._validated[tuple(map(description, (*inputs, *outputs)))]
        except (KeyError, AttributeError):
            kernels = self._validate(inputs, outputs)
        for number, kernel in kernels:
            kernel.run(*inputs, outputs[number])
        return outputs if self._many else outputs[0]

    def _validate(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[tuple[int, ArrayKernel]]:
        """The number and the kernel of each output that is not empty."""
        if len(outputs) != len(self._outputs):
            raise InputError(f"out must have {len(self._outputs)} arrays, not {len(outputs)}")
        arrays = (*inputs, *outputs)
        for array, (shape, dtype) in zip(arrays, self._inputs + self._outputs):
            if not is_array(array) or array.context != self._device.context:
                raise InputError("every array must be a pyopencl.array.Array of the queue's context")
            if (array.shape, array.dtype) != (shape, dtype):
                raise InputError(f"expected an array of {dtype}{list(shape)}, not {array.dtype}{list(array.shape)}")
        kernels = self._validated[tuple(map(description, arrays))] = [
            (number, self._kernel(number, tuple(map(Layout.of, (*inputs, output), self._elements))))
            for number, output in enumerate(outputs)
            if output.size
        ]
        return kernels


@dataclass(frozen=True)
class Spatial(Operation):
    """An operation with one result, on a tensor whose channels come last ("NHWC") or after the batch ("NCHW")."""

    layout: str = field(default="NHWC", kw_only=True)

    @property
    def output_shape(self) -> Shape:
        return self.output_shapes[0]

    @property
    def _planar(self) -> bool:
        require(self.layout in ("NHWC", "NCHW"), f"the layout must be 'NHWC' or 'NCHW', not {self.layout!r}")
        return self.layout == "NCHW"

    def reference(self, x: np.ndarray) -> np.ndarray:
        """The result in NumPy alone."""
        return np.moveaxis(self._formula(np.moveaxis(x, 1, -1)), -1, 1) if self._planar else self._formula(x)

    def _formula(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _axes(self) -> int:
        require(3 <= len(self._shape) <= 5, f"the input {list(self._shape)} must have 1 to 3 spatial axes")
        return len(self._shape) - 2

    def _margins(self, given: object, name: str) -> Any:
        return [[0, 0]] * self._axes() if given is None else _integers(given, name)

    def _bits(self, pad_value: object) -> np.generic:
        try:
            with np.errstate(invalid="ignore"):
                fill = np.array(pad_value).astype(self._dtype).reshape(())
        except (TypeError, ValueError, OverflowError):
            fill = None
        fits = (
            fill is not None and pad_value is not None and (self._dtype.kind not in "iub" or fill.item() == pad_value)
        )
        require(fits, f"the pad value {pad_value!r} does not fit {self._dtype}")
        assert fill is not None
        return self._element.type(fill.view(self._element))


@dataclass(frozen=True)
class SpaceToBatch(Spatial):
    block_shape: Sequence[int]
    paddings: Sequence[Sequence[int]] | None = None
    pad_value: Any = field(default=0, kw_only=True)

    _operator: ClassVar[str] = "SPACE_TO_BATCH_ND"

    def _parameters(self) -> tuple[Any, Any, np.generic]:
        self._axes()
        return (
            _integers(self.block_shape, "block shape"),
            self._margins(self.paddings, "paddings"),
            self._bits(self.pad_value),
        )

    def _infer(self) -> list[Shape]:
        return [space_batch.space_to_batch_shape(self._shape, *self._parameters()[:2], self._planar)]

    def _lower(self, output: int, *inputs: Value) -> Value:
        return space_batch.space_to_batch(inputs[0], *self._parameters(), self._planar)

    def _formula(self, x: np.ndarray) -> np.ndarray:
        return space_to_batch_nd.space_to_batch(x.view(self._element), *self._parameters()).view(x.dtype)


@dataclass(frozen=True)
class BatchToSpace(Spatial):
    block_shape: Sequence[int]
    crops: Sequence[Sequence[int]] | None = None

    _operator: ClassVar[str] = "BATCH_TO_SPACE_ND"

    def _parameters(self) -> tuple[Any, Any]:
        self._axes()
        return _integers(self.block_shape, "block shape"), self._margins(self.crops, "crops")

    def _infer(self) -> list[Shape]:
        return [space_batch.batch_to_space_shape(self._shape, *self._parameters(), self._planar)]

    def _lower(self, output: int, *inputs: Value) -> Value:
        return space_batch.batch_to_space(inputs[0], *self._parameters(), self._planar)

    def _formula(self, x: np.ndarray) -> np.ndarray:
        return batch_to_space_nd.batch_to_space(x, *self._parameters())


@dataclass(frozen=True)
class DynamicBatchToSpace(Spatial):
    """`run(x, block_shape, crops)` reads the last two from int32 device arrays, and gives `result_shape`.

    Whatever they hold, it stays inside its buffers: an element without a source in `x` becomes 0.
    """

    result_shape: Sequence[int]

    _operator: ClassVar[str] = "BATCH_TO_SPACE_ND"

    @property
    def _fill(self) -> np.generic:
        return self._bits(0)

    def _parameter_shapes(self) -> list[Shape]:
        return [(self._axes(),), (self._axes(), 2)]

    def _infer(self) -> list[Shape]:
        shape, channels = _lengths(self.result_shape, "result shape"), 1 if self._planar else -1
        fits = len(shape) == self._axes() + 2 and shape[channels] == self._shape[channels] and min(shape) >= 0
        require(fits and self._fill is not None, f"the result {list(shape)} does not fit the input {list(self._shape)}")
        return [shape]

    def _lower(self, output: int, *inputs: Value) -> Value:
        to_batch = self._operator == SpaceToBatch._operator
        return space_batch.DynamicShuffle.of(inputs, self.output_shape, to_batch, self._fill, self._planar)


@dataclass(frozen=True)
class DynamicSpaceToBatch(DynamicBatchToSpace):
    """`run(x, block_shape, paddings)` reads the last two from int32 device arrays, and gives `result_shape`.

    Whatever they hold, it stays inside its buffers: an element without a source in `x` becomes `pad_value`.
    """

    pad_value: Any = field(default=0, kw_only=True)

    _operator: ClassVar[str] = "SPACE_TO_BATCH_ND"

    @property
    def _fill(self) -> np.generic:
        return self._bits(self.pad_value)


@dataclass(frozen=True)
class Resize(Spatial):
    size: Sequence[int]
    method: str = field(default="bilinear", kw_only=True)
    align_corners: bool = field(default=False, kw_only=True)
    half_pixel_centers: bool = field(default=False, kw_only=True)

    @cached_property
    def _samplings(self) -> resize.Samplings:
        require(
            self.method in ("bilinear", "nearest", "area"),
            f"the method must be 'bilinear', 'nearest' or 'area', not {self.method!r}",
        )
        require(
            self.method == "nearest" or self._dtype in _BLENDABLE,
            f"{self.method} takes {', '.join(map(str, _BLENDABLE))}, not {self._dtype}",
        )
        require(len(self._shape) == 4, f"the input {list(self._shape)} must have 4 axes")
        shape = (1, *self._shape[2:], 1) if self._planar else self._shape
        flags = bool(self.align_corners), bool(self.half_pixel_centers)
        return resize.samplings(shape, _integers(self.size, "size"), *flags, self.method == "bilinear")

    @property
    def _method(self) -> str:
        grows = all(axis.target >= axis.source for axis in self._samplings)
        return "nearest" if self.method == "area" and grows else self.method

    @property
    def _operator(self) -> str:
        return "RESIZE_NEAREST_NEIGHBOR" if self._method == "nearest" else "RESIZE_BILINEAR"

    @property
    def _element(self) -> np.dtype:
        return super()._element if self._method == "nearest" else self._dtype

    def _infer(self) -> list[Shape]:
        size = tuple(axis.target for axis in self._samplings)
        return [self._shape[:2] + size if self._planar else resize.resized_shape(self._shape, self._samplings)]

    def _lower(self, output: int, *inputs: Value) -> Value:
        x, axes, real = inputs[0], self._samplings, np.dtype(np.float32)
        if self._planar:
            x = x.reshape((x.shape[0] * x.shape[1], *x.shape[2:], 1))
        if self._method == "nearest":
            return resize.nearest(x, axes)
        wide = converted(x, real) if x.dtype.kind == "f" else x
        if self._method == "bilinear":
            return converted(resize.bilinear(wide, axes), x.dtype)
        return converted(resize.Area(resize.resized_shape(x.shape, axes), wide.dtype, (wide,), axes), x.dtype)

    def _formula(self, x: np.ndarray) -> np.ndarray:
        formula = {
            "nearest": resize_nearest_neighbor.nearest,
            "bilinear": resize_bilinear.bilinear,
            "area": resize_bilinear.area,
        }[self._method]
        return formula(x, self._samplings)


@dataclass(frozen=True)
class Split(Operation):
    """`views` costs nothing. `configure` and `run` are for when the pieces must be copies."""

    count_or_sizes: int | Sequence[int]
    axis: int = 0

    _operator: ClassVar[str] = "SPLIT"

    @cached_property
    def _pieces(self) -> tuple[int, list[tuple[int, int]]]:
        axis, wanted = _integers(self.axis, "axis"), _integers(self.count_or_sizes, "count or sizes")
        require(np.ndim(axis) == 0 and np.ndim(wanted) <= 1, "it takes one axis, and a count or a list of sizes")
        axis = normal_axis(axis, len(self._shape))
        sizes = split.split_sizes(self._shape[axis], wanted)
        return axis, list(zip(accumulate(sizes, initial=0), sizes))

    def views(self, x: Any) -> list[Any]:
        """The pieces of a NumPy or `pyopencl` array, sharing its memory."""
        shapes, (axis, pieces) = self.output_shapes, self._pieces
        if isinstance(x, np.ndarray):
            return [x[(slice(None),) * axis + (slice(start, start + size),)] for start, size in pieces]
        return [
            type(x)(
                x.queue or x.context,
                shape,
                x.dtype,
                data=x.base_data,
                offset=x.offset + start * x.strides[axis],
                strides=x.strides,
                events=x.events,
            )
            for shape, (start, _) in zip(shapes, pieces)
        ]

    def _infer(self) -> list[Shape]:
        axis, pieces = self._pieces
        return [(*self._shape[:axis], size, *self._shape[axis + 1 :]) for _, size in pieces]

    def _lower(self, output: int, *inputs: Value) -> Value:
        axis, pieces = self._pieces
        return inputs[0].slice(axis, *pieces[output])
