"""The operand/operator table that the loader fills and the passes rewrite."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np

from tflrun.core.packing import PACKED_BITS, unpack
from tflrun.errors import require

Shape = tuple[int, ...]
STRING = np.dtype(object)  # each element is `bytes`, as LiteRT's Python interface gives them


def dtype_named(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (it teaches NumPy the name, and takes longer to import than NumPy itself)
    return np.dtype(name)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


@cache  # NumPy works it out in Python each time
def type_name(dtype: np.dtype) -> str:
    return "string" if dtype == STRING else dtype.name


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero point), with one pair for the tensor or one for each slice along `axis`.

    With a `block_size`, there is a pair for each run of that many elements along the last axis, in row-major order.
    """

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int = 0
    block_size: int = 0

    def along_axis(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Scales and zero points, shaped to broadcast against a tensor of this rank."""
        shape = (-1,) + (1,) * (rank - self.axis % rank - 1) if len(self.scales) > 1 else ()
        return self.scales.reshape(shape), self.zero_points.astype(np.int32).reshape(shape)


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor. `index` identifies it within its graph.

    A constant is held in `stored`, as narrow as the file has it; `data` decodes that.
    """

    index: int
    name: str
    dtype: np.dtype
    shape: Shape
    quantization: Quantization | None = None
    stored: np.ndarray | None = None
    shape_signature: Shape | None = None
    is_variable: bool = False
    unsupported: str | None = None  # names a type or encoding that no operator can read
    packed: str | None = None  # the type in the file, such as int4, of a constant that is stored as packed bytes
    sparsity: Mapping[str, Any] | None = None  # how the file stores a constant that is dense here
    narrow: "Operand | None" = None  # the float16 or quantised constant that this float32 one dequantises

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def scale(self) -> float:
        """The scale of a tensor that is quantised as a whole, else 0."""
        q = self.quantization
        return float(q.scales[0]) if q and len(q.scales) == 1 else 0.0

    @property
    def zero_point(self) -> int:
        q = self.quantization
        return int(q.zero_points[0]) if q and len(q.scales) == 1 else 0

    @property
    def is_constant(self) -> bool:
        return self.stored is not None

    @property
    def data(self) -> np.ndarray | None:
        """The elements of a constant. Those of a packed or dequantised one are decoded at each call."""
        if self.narrow:
            return self.narrow.dequantize(self.narrow.value)
        if self.packed and self.stored is not None:
            return unpack(self.stored, PACKED_BITS[self.packed], self.dtype)[: self.size].reshape(self.shape)
        return self.stored

    @property
    def value(self) -> np.ndarray:
        """The elements of an operand that has to be known on the host."""
        data = self.data
        require(data is not None, f"tensor '{self.name}' must be a constant")
        assert data is not None
        return data

    def holding(self, data: np.ndarray) -> Self:
        """The same tensor as a constant with these elements."""
        return replace(self, shape=data.shape, dtype=data.dtype, stored=data, packed=None, narrow=None)

    def dequantize(self, x: np.ndarray) -> np.ndarray:
        """The float32 values that elements of this tensor stand for."""
        if x.dtype.kind == "f":
            return x.astype(np.float32, copy=False)
        assert self.quantization is not None
        scales, zeros = self.quantization.along_axis(x.ndim)
        return (x.astype(np.int32) - zeros).astype(np.float32) * scales

    def describe(self) -> str:
        return f"{self.unsupported or self.packed or type_name(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Operator:
    """One operation. An optional input that the file leaves out is None."""

    index: int
    name: str
    operands: tuple[Operand | None, ...]
    outputs: tuple[Operand, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    custom_options: bytes = b""
    graphs: tuple["Graph", ...] = ()  # those that its options name, in their order
    intermediates: tuple[Operand, ...] = ()  # carry the quantisation of values inside the operator
    home: int = 0  # the index of the graph in which the file has it
    bit_exact: bool = False  # its float results must round as LiteRT's do, because a later layer quantises them
    replaces: tuple["Operator", ...] = ()  # if a pass made it: those of the file whose work it does

    @property
    def activation(self) -> str:
        return self.options.get("fused_activation_function", "NONE")

    @property
    def inputs(self) -> tuple[Operand, ...]:
        """The inputs that are present."""
        return tuple(operand for operand in self.operands if operand is not None)

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    def optional(self, position: int) -> Operand | None:
        return self.operands[position] if position < len(self.operands) else None

    def __str__(self) -> str:
        return f"{self.name} (operator {self.index}{f' of graph {self.home}' if self.home else ''})"


@dataclass(frozen=True, eq=False)
class Graph:
    """Operators in an order in which they can run. `operands` maps each index to its operand."""

    name: str
    operands: Mapping[int, Operand]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    index: int = 0  # among the graphs of its model

    def producers(self) -> dict[int, Operator]:
        return {operand.index: op for op in self.operators for operand in op.outputs}

    def consumers(self) -> dict[int, list[Operator]]:
        found = defaultdict(list)
        for op in self.operators:
            for operand in op.inputs:
                found[operand.index].append(op)
        return found


@dataclass(frozen=True)
class Signature:
    """Names for the inputs and outputs of one graph."""

    graph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class ModelFile:
    graphs: tuple[Graph, ...]
    signatures: Mapping[str, Signature]
    content: memoryview  # the whole .tflite file, which may lie in a bundle, of which constants are views
    metadata: Mapping[str, memoryview] = field(default_factory=dict)

    @property
    def words(self) -> list[bytes]:
        """The strings among the model's constants."""
        strings = (x for graph in self.graphs for x in graph.operands.values() if x.is_constant and x.dtype == STRING)
        return [word for x in strings for word in x.value.flat]
