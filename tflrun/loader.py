"""From the bytes of a .tflite file to a `Model`. Constants are views of those bytes."""

import math
import mmap
import os
import re
import struct
from functools import cache
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from tflrun.errors import Invalid, ModelError, require
from tflrun.ir import Graph, Model, Operand, Operator, Quantization, Signature


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


# The additions are in LiteRT's schema but not in the `tflite` package's.
_OPERATORS = _names(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
_TYPES = _names(tflite.TensorType) | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_OPTIONS = _names(tflite.BuiltinOptions)
_OPTIONS_2 = _names(tflite.BuiltinOptions2)
_NUMPY_TYPES = re.compile(r"FLOAT(16|32|64)|U?INT(8|16|32|64)|COMPLEX\d+|BOOL")
_ENUM_OPTIONS = {
    "padding": _names(tflite.Padding),
    "fused_activation_function": _names(tflite.ActivationFunctionType),
    "output_type": _TYPES,
    "out_type": _TYPES,
}


def load_file(path: str | os.PathLike[str]) -> Model:
    try:
        with open(path, "rb") as file:
            empty = os.fstat(file.fileno()).st_size == 0
            content = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"cannot open the model {os.fspath(path)}: {error.strerror}") from None
    return load_bytes(content, os.fspath(path))


def load_bytes(content: bytes | mmap.mmap, origin: str = "the model") -> Model:
    if len(content) == 0:
        raise ModelError(f"{origin} is empty")
    if content[4:8] != b"TFL3":
        raise ModelError(f"{origin} is not a .tflite model: it lacks the identifier TFL3")
    try:
        return _Reader(content).model()
    except Invalid as error:
        raise ModelError(f"{origin} is damaged: {error}") from None
    except (struct.error, IndexError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{origin} is truncated or damaged: an offset in it points outside the file") from error


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _ints(vector: Any) -> tuple[int, ...]:
    """The accessors give 0 for a vector that is absent."""
    return tuple(vector.tolist()) if isinstance(vector, np.ndarray) else ()


@cache
def _accessors(kind: str) -> dict[str, str]:
    """The fields of an options table, from their snake_case names to their accessors."""
    methods = vars(getattr(tflite, kind))
    helpers = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|AsNumpy|IsNone)")
    fields = [name for name in methods if not helpers.fullmatch(name)]
    return {
        re.sub(r"(?<!^)([A-Z])", r"_\1", name).lower(): name + "AsNumpy" if name + "AsNumpy" in methods else name
        for name in fields
        if not (name.endswith("Length") and name.removesuffix("Length") in fields)
    }


def _options(op: Any) -> dict[str, Any]:
    kind, union = _OPTIONS.get(op.BuiltinOptionsType()), op.BuiltinOptions()
    if union is None:
        kind, union = _OPTIONS_2.get(op.BuiltinOptions2Type()), op.BuiltinOptions2()
    if union is None or kind is None or kind == "NONE":
        return {}
    table = getattr(tflite, kind)()
    table.Init(union.Bytes, union.Pos)
    options = {}
    for name, accessor in _accessors(kind).items():
        value = getattr(table, accessor)()
        if accessor.endswith("AsNumpy"):
            value = _ints(value)
        elif name in _ENUM_OPTIONS and isinstance(value, int):
            require(value in _ENUM_OPTIONS[name], f"an operator has the unknown {name} {value}")
            value = _ENUM_OPTIONS[name][value]
        options[name] = value
    return options


def _operator_name(code: Any) -> str:
    # Either field may be the only one set, and the accessor `BuiltinCode` hides the newer one below 127.
    number = max(code._tab.GetSlot(10, 0, Int32Flags), code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return _text(code.CustomCode()) or "CUSTOM"
    return _OPERATORS.get(number, f"builtin operator {number}")


def _quantization(table: Any) -> Quantization | None:
    if table is None or table.ScaleLength() == 0:
        return None
    scales = table.ScaleAsNumpy()
    zero_points = np.array(_ints(table.ZeroPointAsNumpy()) or (0,), np.int64)
    require(len(zero_points) in (1, len(scales)), "a tensor's counts of scales and zero points differ")
    return Quantization(scales, np.broadcast_to(zero_points, scales.shape), table.QuantizedDimension())


class _Reader:
    def __init__(self, content: bytes | mmap.mmap) -> None:
        self.content = content
        self.root = tflite.Model.GetRootAs(content)
        self.names = [_operator_name(self.root.OperatorCodes(i)) for i in range(self.root.OperatorCodesLength())]

    def model(self) -> Model:
        root = self.root
        require(root.SubgraphsLength() > 0, "it has no graph")
        graphs = tuple(self.graph(root.Subgraphs(i)) for i in range(root.SubgraphsLength()))
        definitions = [root.SignatureDefs(i) for i in range(root.SignatureDefsLength())]
        signatures = {_text(table.SignatureKey()): self.signature(table, graphs) for table in definitions}
        return Model(graphs, signatures, memoryview(self.content))

    def signature(self, table: Any, graphs: tuple[Graph, ...]) -> Signature:
        def names(entry: Any, count: int) -> dict[str, int]:
            return dict(sorted((_text(entry(i).Name()), entry(i).TensorIndex()) for i in range(count)))

        index = table.SubgraphIndex()
        inputs, outputs = names(table.Inputs, table.InputsLength()), names(table.Outputs, table.OutputsLength())
        require(index < len(graphs), f"a signature names graph {index} of {len(graphs)}")
        require({*inputs.values(), *outputs.values()} <= graphs[index].operands.keys(), "a signature names no tensor")
        return Signature(index, inputs, outputs)

    def graph(self, table: Any) -> Graph:
        operands = {i: self.operand(i, table.Tensors(i)) for i in range(table.TensorsLength())}

        def find(index: int) -> Operand:
            require(index in operands, f"tensor {index} is used, but there are {len(operands)} tensors")
            return operands[index]

        operators = []
        for index in range(table.OperatorsLength()):
            op = table.Operators(index)
            require(op.OpcodeIndex() < len(self.names), f"operator {index} has no entry in the table of opcodes")
            inputs = tuple(None if i == -1 else find(i) for i in _ints(op.InputsAsNumpy()))
            outputs = tuple(find(i) for i in _ints(op.OutputsAsNumpy()))
            custom = op.CustomOptionsAsNumpy().tobytes() if op.CustomOptionsLength() else b""
            operators.append(Operator(index, self.names[op.OpcodeIndex()], inputs, outputs, _options(op), custom))
        graph_inputs = tuple(find(i).index for i in _ints(table.InputsAsNumpy()))
        graph_outputs = tuple(find(i).index for i in _ints(table.OutputsAsNumpy()))
        return Graph(_text(table.Name()), operands, tuple(operators), graph_inputs, graph_outputs)

    def operand(self, index: int, table: Any) -> Operand:
        name, shape = _text(table.Name()), _ints(table.ShapeAsNumpy())
        require(min(shape, default=0) >= 0, f"tensor {index} has the shape {list(shape)}")
        kind = _TYPES.get(table.Type(), f"type {table.Type()}")
        unsupported = None if _NUMPY_TYPES.fullmatch(kind) else kind.lower()
        dtype = np.dtype(np.bytes_ if kind == "STRING" else np.int8 if unsupported else kind.lower())
        if table.Sparsity() is not None:
            unsupported = f"sparse {kind.lower()}"
        raw, data = self.buffer(table.Buffer()), None
        if raw.size and not unsupported:
            needed = math.prod(shape) * dtype.itemsize
            require(raw.size >= needed, f"tensor {index} needs {needed} bytes, but its buffer has {raw.size}")
            data = raw[:needed].view(dtype).reshape(shape)
        signature = _ints(table.ShapeSignatureAsNumpy()) or None
        quantization = _quantization(table.Quantization())
        return Operand(index, name, dtype, shape, quantization, data, signature, table.IsVariable(), unsupported)

    def buffer(self, index: int) -> np.ndarray:
        if index == 0:
            return np.empty(0, np.uint8)
        require(index < self.root.BuffersLength(), f"buffer {index} does not exist")
        table = self.root.Buffers(index)
        if table.Offset() > 1:  # stored behind the flatbuffer
            return np.frombuffer(self.content, np.uint8, table.Size(), table.Offset())
        return table.DataAsNumpy() if table.DataLength() else np.empty(0, np.uint8)
