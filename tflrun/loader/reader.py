"""Walks the tables of a .tflite file."""

import math
import mmap
import re
from collections.abc import Sized
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import tflite

from tflrun.core import limits, packing
from tflrun.core.ir import Graph, ModelFile, Operand, Operator, Quantization, Shape, Signature
from tflrun.errors import require
from tflrun.loader import encodings, schema, versions

_NUMPY_TYPES = re.compile(r"bfloat16|float(16|32|64)|u?int(8|16|32|64)|complex\d+|bool")
_OTHER_TYPES = {"string": np.object_, "resource": np.object_, "variant": np.object_, "uint4": np.uint8}
_MAX_ELEMENTS = 2**62
_EXPANSION = 1024  # how much larger than the file its sparse constants may become
_COPIES, _SPARE_BYTES = 8, 16 << 20  # how often the file's size may be copied out of it as names, lists and options
_Copied = TypeVar("_Copied", bound=Sized)


def _quantization(table: Any) -> Quantization | None:
    if table is None or table.ScaleLength() == 0:
        return None
    scales = table.ScaleAsNumpy()
    zero_points = table.ZeroPointAsNumpy() if table.ZeroPointLength() else np.zeros(1, np.int64)
    require(len(zero_points) in (1, len(scales)), "a tensor's counts of scales and zero points differ")
    return Quantization(scales, np.broadcast_to(zero_points, scales.shape), table.QuantizedDimension())


def _blockwise(operand: Operand, table: Any, operands: dict[int, Operand]) -> Operand:
    """A tensor's blockwise quantisation, whose scales and zero points are tensors of their own."""
    details = table.Details()
    require(details is not None, f"tensor {operand.index} lacks the details of its quantisation")
    scales, zeros, block = (schema.int_field(details, position) for position in range(3))
    *across, block = schema.int_vector(details, 3) or (block,)
    if table.DetailsType() == schema.MULTI_AXIS or across not in ([], [1] * (operand.rank - 1)):
        return replace(operand, unsupported="quantisation along several axes")
    require(scales in operands and operands[scales].is_constant, f"tensor {operand.index} lacks its scales")
    fits = block > 0 and operand.rank and operand.shape[-1] % block == 0
    require(fits and operands[scales].size * block == operand.size, f"tensor {operand.index} does not fit its blocks")
    found = operands[scales].value.ravel()
    found = found if found.dtype == np.float16 else found.astype(np.float32, copy=False)
    offsets = np.zeros(1, np.int64)
    if zeros != -1:
        require(zeros in operands and operands[zeros].size == found.size, f"tensor {operand.index} lacks zero points")
        offsets = operands[zeros].value.astype(np.int64).ravel()
    quantization = Quantization(found, np.broadcast_to(offsets, found.shape), table.QuantizedDimension(), block)
    return replace(operand, quantization=quantization)


def _unused(operands: dict[int, Operand]) -> int:
    """Add a tensor for an argument that a called graph does not read, and lists as -1."""
    index = len(operands)
    operands[index] = Operand(index, "unused", np.dtype(np.float32), (0,))
    return index


class Reader:
    def __init__(self, content: bytes | mmap.mmap | memoryview) -> None:
        self.content = content
        self.allowance = _COPIES * len(content) + _SPARE_BYTES
        self.decoded: dict[int, np.ndarray] = {}  # strings by their buffer, which signatures share
        self.root = root = tflite.Model.GetRootAs(content)
        self.tables = self.entries(root.Subgraphs, root.SubgraphsLength(), "graphs")
        limits.enforce("tensors", sum(self.fitting(t.TensorsLength()) for t in self.tables), "the model has {} tensors")
        operators = sum(self.fitting(table.OperatorsLength()) for table in self.tables)
        limits.enforce("operators", operators, "the model has {} operators")
        codes = self.entries(root.OperatorCodes, root.OperatorCodesLength(), "opcodes")
        self.names = [self.copied(schema.operator_name(code)) for code in codes]
        self.versions = [code.Version() for code in codes]
        self.graphs: dict[int, Graph] = {}
        self.depths: dict[int, int] = {}
        self.dense_bytes = 0

    def copied(self, item: _Copied, size: int = 1) -> _Copied:
        """Count the bytes copied out of the file. Tables may overlap, so a small file could ask for endless work."""
        self.allowance -= size * len(item)
        require(self.allowance >= 0, "its tables refer to the same bytes over and over")
        return item

    def text(self, raw: bytes | None) -> str:
        return self.copied(schema.text(raw))

    def ints(self, vector: Any) -> tuple[int, ...]:
        return self.copied(schema.ints(vector), 16)

    def fitting(self, count: int) -> int:
        require(4 * count <= len(self.content), f"a table claims {count} entries, which the file is too short for")
        return count

    def entries(self, accessor: Any, count: int, what: str) -> list[Any]:
        limits.enforce("operators", self.fitting(count), f"the model has {{}} {what}")
        return [accessor(i) for i in self.copied(range(count), 64)]

    def model(self) -> ModelFile:
        root = self.root
        require(self.tables, "it has no graph")
        graphs = tuple(self.graph(index, ()) for index in range(len(self.tables)))
        definitions = self.entries(root.SignatureDefs, root.SignatureDefsLength(), "signatures")
        signatures = {self.text(table.SignatureKey()): self.signature(table) for table in definitions}
        notes = self.entries(root.Metadata, root.MetadataLength(), "entries of metadata")
        metadata = {
            self.text(t.Name()): self.buffer(t.Buffer()).data for t in notes if t.Buffer() < root.BuffersLength()
        }
        builtins = (pair for pair in zip(self.names, self.versions) if pair[0] in schema.BUILTINS)
        versions.warn_of_newer(root.Version(), builtins, len(self.content))
        return ModelFile(graphs, signatures, memoryview(self.content), metadata)

    def signature(self, table: Any) -> Signature:
        def names(accessor: Any, count: int) -> dict[str, int]:
            return dict(sorted((self.text(x.Name()), x.TensorIndex()) for x in self.entries(accessor, count, "names")))

        index = table.SubgraphIndex()
        inputs, outputs = names(table.Inputs, table.InputsLength()), names(table.Outputs, table.OutputsLength())
        require(index in self.graphs, f"a signature names graph {index} of {len(self.graphs)}")
        known = self.graphs[index].operands.keys()
        require({*inputs.values(), *outputs.values()} <= known, "a signature names no tensor")
        return Signature(index, inputs, outputs)

    def graph(self, index: int, callers: tuple[int, ...]) -> Graph:
        require(index in range(len(self.tables)), f"an operator calls graph {index} of {len(self.tables)}")
        require(index not in callers, f"graph {index} calls itself")
        limits.enforce("nesting", len(callers) + self.depths.get(index, 0), "graphs are nested {} deep")
        if index not in self.graphs:
            self.graphs[index] = graph = self.read_graph(index, (*callers, index))
            called = (inner.index for op in graph.operators for inner in op.graphs)
            self.depths[index] = max((self.depths[inner] + 1 for inner in called), default=0)
        return self.graphs[index]

    def read_graph(self, number: int, callers: tuple[int, ...]) -> Graph:
        table = self.tables[number]
        tensors = [table.Tensors(i) for i in range(table.TensorsLength())]
        operands = {i: self.operand(i, tensor) for i, tensor in enumerate(tensors)}
        for i, tensor in enumerate(tensors):
            if (q := tensor.Quantization()) is not None and q.DetailsType() in (schema.BLOCKWISE, schema.MULTI_AXIS):
                operands[i] = _blockwise(operands[i], q, operands)
                self.copied(getattr(operands[i].quantization, "scales", ()))

        def find(index: int) -> Operand:
            require(index in operands, f"tensor {index} is used, but there are {len(operands)} tensors")
            return operands[index]

        operators = []
        for index in range(table.OperatorsLength()):
            op = table.Operators(index)
            require(op.OpcodeIndex() < len(self.names), f"operator {index} has no entry in the table of opcodes")
            options = schema.options(op)
            for value in options.values():
                if isinstance(value, tuple | bytes):
                    self.copied(value, 16 if isinstance(value, tuple) else 1)
            called = [i for name, value in options.items() if "subgraph" in name for i in np.ravel(value).tolist()]
            operators.append(
                Operator(
                    index,
                    self.names[op.OpcodeIndex()],
                    tuple(None if i == -1 else find(i) for i in self.ints(op.InputsAsNumpy())),
                    tuple(map(find, self.ints(op.OutputsAsNumpy()))),
                    options,
                    self.copied(self.custom_options(op)),
                    tuple(self.graph(i, callers) for i in called),
                    tuple(map(find, self.ints(op.IntermediatesAsNumpy()))),
                    number,
                )
            )
        outputs = tuple(find(i).index for i in self.ints(table.OutputsAsNumpy()))
        given = [None if i == -1 and number else find(i).index for i in self.ints(table.InputsAsNumpy())]
        inputs = tuple(_unused(operands) if i is None else i for i in given)
        return Graph(self.text(table.Name()), operands, tuple(operators), inputs, outputs, number)

    def custom_options(self, op: Any) -> bytes:
        if op.LargeCustomOptionsOffset() > 1:
            return self.behind(op.LargeCustomOptionsOffset(), op.LargeCustomOptionsSize()).tobytes()
        return op.CustomOptionsAsNumpy().tobytes() if op.CustomOptionsLength() else b""

    def operand(self, index: int, table: Any) -> Operand:
        require(table.ShapeLength() <= limits.MOST_AXES, f"tensor {index} has {table.ShapeLength()} axes")
        shape, kind = self.ints(table.ShapeAsNumpy()), schema.TYPES.get(table.Type(), f"type {table.Type()}").lower()
        valid = min(shape, default=0) >= 0 and math.prod(n or 1 for n in shape) < _MAX_ELEMENTS
        require(valid, f"tensor {index} has the impossible shape {list(shape)}")
        native, raw = _NUMPY_TYPES.fullmatch(kind), self.buffer(table.Buffer())
        packed = kind if kind in packing.PACKED_BITS and raw.size else None
        dtype = np.dtype(kind if native else _OTHER_TYPES.get(kind, np.int8))
        sparsity = None if table.Sparsity() is None else schema.sparsity(table.Sparsity())
        for level in sparsity["dim_metadata"] if sparsity else ():
            self.copied(level.get("array_segments", ()), 4)
            self.copied(level.get("array_indices", ()))
        data = None
        if packed:
            data = self.packed_contents(index, raw, packing.PACKED_BITS[packed], dtype, shape, sparsity)
        elif native and (raw.size or sparsity):
            data = self.contents(index, raw[: raw.size - raw.size % dtype.itemsize].view(dtype), shape, sparsity)
        elif kind == "string" and raw.size:
            data = self.contents(index, self.strings(table.Buffer()), shape, None)
        if data is not None:
            data.flags.writeable = False
        elsewhere = data is None and schema.int_field(table._tab, schema.EXTERNAL_BUFFER)
        return Operand(
            index,
            self.text(table.Name()),
            dtype,
            shape,
            _quantization(table.Quantization()),
            data,
            self.ints(table.ShapeSignatureAsNumpy()) or None,
            table.IsVariable(),
            "weights in another file" if elsewhere else None if native or packed or kind == "string" else kind,
            packed,
            sparsity,
        )

    def packed_contents(
        self, index: int, raw: np.ndarray, bits: int, dtype: np.dtype, shape: Shape, sparsity: dict[str, Any] | None
    ) -> np.ndarray:
        if sparsity:
            elements = packing.unpack(self.copied(raw), bits, dtype)
            return packing.pack(self.contents(index, elements, shape, sparsity), bits)
        return self.contents(index, raw, (-(-math.prod(shape) * bits // 8),), None)

    def strings(self, buffer: int) -> np.ndarray:
        if buffer not in self.decoded:
            self.decoded[buffer] = encodings.strings(self.copied(self.buffer(buffer)))
        return self.decoded[buffer]

    def contents(self, index: int, values: np.ndarray, shape: Shape, sparsity: dict[str, Any] | None) -> np.ndarray:
        size = math.prod(shape)
        if sparsity:
            self.dense_bytes += size * values.itemsize
            limits.enforce("memory_bytes", self.dense_bytes, "the sparse constants need {} bytes")
            require(self.dense_bytes <= _EXPANSION * len(self.content), f"the sparse shape {list(shape)} is too large")
            return encodings.densify(values, shape, sparsity)
        require(
            values.size >= size,
            f"tensor {index} needs {size * values.itemsize} bytes, but its buffer has {values.nbytes}",
        )
        return values[:size].reshape(shape)

    def buffer(self, index: int) -> np.ndarray:
        if index == 0:
            return np.empty(0, np.uint8)
        require(index < self.root.BuffersLength(), f"buffer {index} does not exist")
        table = self.root.Buffers(index)
        if table.Offset() > 1:
            return self.behind(table.Offset(), table.Size())
        return table.DataAsNumpy() if table.DataLength() else np.empty(0, np.uint8)

    def behind(self, offset: int, size: int) -> np.ndarray:
        """Bytes that are stored behind the flatbuffer, as in files over 2 GB."""
        return np.frombuffer(self.content, np.uint8, size, offset)
