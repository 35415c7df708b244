"""Walks the tables of a .tflite file."""

import math
import re
from collections.abc import Sized
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tflrun.core import limits, packing
from tflrun.core.ir import Graph, ModelFile, Operand, Operator, Quantization, Shape, Signature, dtype_named
from tflrun.errors import require
from tflrun.loader import encodings, schema, versions
from tflrun.loader.flatbuffer import INT8, INT32, UINT8, UINT32, UINT64, Bytes, Table

_NUMPY_TYPES = re.compile(r"bfloat16|float(16|32|64)|u?int(8|16|32|64)|complex\d+|bool")
_OTHER_TYPES = {"string": "object", "resource": "object", "variant": "object", "uint4": "uint8"}
_NO_BYTES = np.empty(0, np.uint8)
_MAX_ELEMENTS = 2**62
_EXPANSION = 1024  # how much larger than the file its sparse constants may become
_COPIES, _SPARE_BYTES = 8, 16 << 20  # how often the file's size may be copied out of it as names, lists and options
_Copied = TypeVar("_Copied", bound=Sized)


def _quantization(table: Table | None) -> Quantization | None:
    if table is None or not (scales := table.array(schema.Quantization.SCALES, np.float32)).size:
        return None
    zero_points = table.array(schema.Quantization.ZERO_POINTS, np.int64)
    if len(zero_points) != len(scales):
        require(len(zero_points) <= 1, "a tensor's counts of scales and zero points differ")
        zero_points = np.broadcast_to(zero_points if zero_points.size else np.int64(0), scales.shape)
    return Quantization(scales, zero_points, table.number(schema.Quantization.AXIS, INT32))


def _details_type(table: Table) -> int:
    return table.number(schema.Quantization.DETAILS_TYPE, UINT8)


def _blockwise(operand: Operand, table: Table, operands: dict[int, Operand]) -> Operand:
    """A tensor's blockwise quantisation, whose scales and zero points are tensors of their own."""
    details, fields = table.table(schema.Quantization.DETAILS), schema.Blockwise
    require(details is not None, f"tensor {operand.index} lacks the details of its quantisation")
    assert details is not None
    scales, zeros, block = (details.number(x, INT32) for x in (fields.SCALES, fields.ZERO_POINTS, fields.BLOCK_SIZE))
    *across, block = details.ints(fields.BLOCK_SHAPE) or (block,)
    if _details_type(table) == schema.MULTI_AXIS or across not in ([], [1] * (operand.rank - 1)):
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
    axis = table.number(schema.Quantization.AXIS, INT32)
    return replace(operand, quantization=Quantization(found, np.broadcast_to(offsets, found.shape), axis, block))


def _unused(operands: dict[int, Operand]) -> int:
    """Add a tensor for an argument that a called graph does not read, and lists as -1."""
    index = len(operands)
    operands[index] = Operand(index, "unused", np.dtype(np.float32), (0,))
    return index


class Reader:
    def __init__(self, content: Bytes) -> None:
        self.content = content
        self.allowance = _COPIES * len(content) + _SPARE_BYTES
        self.decoded: dict[int, np.ndarray] = {}  # strings by their buffer, which signatures share
        self.root = root = Table(content)
        self.buffers = root.vector(schema.Model.BUFFERS)
        self.tables = self.entries(root, schema.Model.GRAPHS, "graphs")
        for field, what in ((schema.Graph.TENSORS, "tensors"), (schema.Graph.OPERATORS, "operators")):
            limits.enforce(what, sum(self.fitting(t.length(field)) for t in self.tables), f"the model has {{}} {what}")
        codes = self.entries(root, schema.Model.OPERATOR_CODES, "opcodes")
        self.names = [self.copied(schema.operator_name(code)) for code in codes]
        self.versions = [code.number(schema.OperatorCode.VERSION, INT32, 1) for code in codes]
        self.graphs: dict[int, Graph] = {}
        self.depths: dict[int, int] = {}
        self.dense_bytes = 0

    def copied(self, item: _Copied, size: int = 1) -> _Copied:
        """Count the bytes copied out of the file. Tables may overlap, so a small file could ask for endless work."""
        self.allowance -= size * len(item)
        require(self.allowance >= 0, "its tables refer to the same bytes over and over")
        return item

    def text(self, table: Table, field: int) -> str:
        return self.copied(table.text(field))

    def ints(self, table: Table, field: int) -> tuple[int, ...]:
        return self.copied(table.ints(field), 16)

    def fitting(self, count: int) -> int:
        require(4 * count <= len(self.content), f"a table claims {count} entries, which the file is too short for")
        return count

    def entries(self, table: Table, field: int, what: str) -> list[Table]:
        count = self.fitting(table.length(field))
        limits.enforce("operators", count, f"the model has {{}} {what}")
        self.copied(range(count), 64)
        return table.tables(field)

    def named(self, table: Table, field: int, what: str) -> list[tuple[str, int]]:
        entries = self.entries(table, field, what)
        return [(self.text(x, schema.Named.NAME), x.number(schema.Named.INDEX, UINT32)) for x in entries]

    def model(self) -> ModelFile:
        root = self.root
        require(self.tables, "it has no graph")
        graphs = tuple(self.graph(index, ()) for index in range(len(self.tables)))
        definitions = self.entries(root, schema.Model.SIGNATURES, "signatures")
        signatures = {self.text(table, schema.Signature.KEY): self.signature(table) for table in definitions}
        notes = self.named(root, schema.Model.METADATA, "entries of metadata")
        metadata = {name: self.buffer(index).data for name, index in notes if index < self.buffers[1]}
        builtins = (pair for pair in zip(self.names, self.versions) if pair[0] in schema.BUILTINS)
        versions.warn_of_newer(root.number(schema.Model.VERSION, UINT32), builtins, len(self.content))
        return ModelFile(graphs, signatures, memoryview(self.content), metadata)

    def signature(self, table: Table) -> Signature:
        index, sides = table.number(schema.Signature.GRAPH, UINT32), (schema.Signature.INPUTS, schema.Signature.OUTPUTS)
        inputs, outputs = (dict(sorted(self.named(table, side, "names"))) for side in sides)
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
        tensors = table.tables(schema.Graph.TENSORS)
        operands = {i: self.operand(i, tensor) for i, tensor in enumerate(tensors)}
        for i, tensor in enumerate(tensors):
            if (q := tensor.table(schema.Tensor.QUANTIZATION)) and _details_type(q) in (
                schema.BLOCKWISE,
                schema.MULTI_AXIS,
            ):
                operands[i] = _blockwise(operands[i], q, operands)
                self.copied(getattr(operands[i].quantization, "scales", ()))

        def find(index: int) -> Operand:
            require(index in operands, f"tensor {index} is used, but there are {len(operands)} tensors")
            return operands[index]

        operators = []
        for index, op in enumerate(table.tables(schema.Graph.OPERATORS)):
            code = op.number(schema.Operator.CODE, UINT32)
            require(code < len(self.names), f"operator {index} has no entry in the table of opcodes")
            options = schema.options(op)
            for value in options.values():
                if isinstance(value, tuple | bytes):
                    self.copied(value, 16 if isinstance(value, tuple) else 1)
            called = [i for name, value in options.items() if "subgraph" in name for i in np.ravel(value).tolist()]
            operators.append(
                Operator(
                    index,
                    self.names[code],
                    tuple(None if i == -1 else find(i) for i in self.ints(op, schema.Operator.INPUTS)),
                    tuple(map(find, self.ints(op, schema.Operator.OUTPUTS))),
                    options,
                    self.copied(self.custom_options(op)),
                    tuple(self.graph(i, callers) for i in called),
                    tuple(map(find, self.ints(op, schema.Operator.INTERMEDIATES))),
                    number,
                )
            )
        outputs = tuple(find(i).index for i in self.ints(table, schema.Graph.OUTPUTS))
        given = [None if i == -1 and number else find(i).index for i in self.ints(table, schema.Graph.INPUTS)]
        inputs = tuple(_unused(operands) if i is None else i for i in given)
        return Graph(self.text(table, schema.Graph.NAME), operands, tuple(operators), inputs, outputs, number)

    def custom_options(self, op: Table) -> bytes:
        if (offset := op.number(schema.Operator.LARGE_OPTIONS_OFFSET, UINT64)) > 1:
            return self.behind(offset, op.number(schema.Operator.LARGE_OPTIONS_SIZE, UINT64)).tobytes()
        return op.array(schema.Operator.CUSTOM_OPTIONS, np.uint8).tobytes()

    def operand(self, index: int, table: Table) -> Operand:
        fields = schema.Tensor
        rank, number, buffer = (
            table.length(fields.SHAPE),
            table.number(fields.TYPE, INT8),
            table.number(fields.BUFFER, UINT32),
        )
        require(rank <= limits.MOST_AXES, f"tensor {index} has {rank} axes")
        shape, kind = self.ints(table, fields.SHAPE), schema.TYPES.get(number, f"type {number}").lower()
        valid = min(shape, default=0) >= 0 and math.prod(n or 1 for n in shape) < _MAX_ELEMENTS
        require(valid, f"tensor {index} has the impossible shape {list(shape)}")
        native, raw = _NUMPY_TYPES.fullmatch(kind), self.buffer(buffer)
        packed = kind if kind in packing.PACKED_BITS and raw.size else None
        dtype = dtype_named(kind if native else _OTHER_TYPES.get(kind, "int8"))
        sparsity = schema.sparsity(sparse) if (sparse := table.table(fields.SPARSITY)) else None
        for level in sparsity["dim_metadata"] if sparsity else ():
            self.copied(level.get("array_segments", ()), 4)
            self.copied(level.get("array_indices", ()))
        data = None
        if packed:
            data = self.packed_contents(index, raw, packing.PACKED_BITS[packed], dtype, shape, sparsity)
        elif native and (raw.size or sparsity):
            data = self.contents(index, raw[: raw.size - raw.size % dtype.itemsize].view(dtype), shape, sparsity)
        elif kind == "string" and raw.size:
            data = self.contents(index, self.strings(buffer), shape, None)
        if data is not None:
            data.flags.writeable = False
        elsewhere = data is None and table.number(fields.EXTERNAL_BUFFER, UINT32)
        return Operand(
            index,
            self.text(table, fields.NAME),
            dtype,
            shape,
            _quantization(table.table(fields.QUANTIZATION)),
            data,
            self.ints(table, fields.SHAPE_SIGNATURE) or None,
            bool(table.number(fields.IS_VARIABLE, UINT8)),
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
            return _NO_BYTES
        start, count = self.buffers
        require(index < count, f"buffer {index} does not exist")
        table = Table(self.content, start + 4 * index)
        if (offset := table.number(schema.Buffer.OFFSET, UINT64)) > 1:
            return self.behind(offset, table.number(schema.Buffer.SIZE, UINT64))
        return table.array(schema.Buffer.DATA, np.uint8)

    def behind(self, offset: int, size: int) -> np.ndarray:
        """Bytes that are stored behind the flatbuffer, as in files over 2 GB."""
        return np.frombuffer(self.content, np.uint8, size, offset)
