"""Writes real .tflite files from a few lines of Python, with LiteRT's schema."""

from dataclasses import dataclass, replace

import flatbuffers
import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_OPTION_TABLES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", *(f"REDUCE_{x}" for x in ("MAX", "MIN", "PROD", "ANY", "ALL"))), "Reducer"),
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    "RANDOM_UNIFORM": "Random",
    "MULTINOMIAL": "Random",
    "RANDOM_STANDARD_NORMAL": "Random",
}
_UNIONS = {"builtinOptions": schema.BuiltinOptions, "builtinOptions2": schema.BuiltinOptions2}
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_ENUMS = {
    "padding": schema.Padding,
    "fused_activation_function": schema.ActivationFunctionType,
    "output_type": schema.TensorType,
    "out_type": schema.TensorType,
    "key_dtype": schema.TensorType,
    "value_dtype": schema.TensorType,
}


@dataclass(frozen=True)
class Tensor:
    """A tensor to be. With `data` it is a constant; a vector of scales runs along `axis`.

    With `block`, there is a scale for each run of that many elements. Packed types take a byte for each in `data`.
    """

    dtype: str = "float32"
    shape: tuple = ()
    scale: object = None
    zero: object = 0
    axis: int = 0
    data: object = None
    name: str = ""
    variable: bool = False
    block: int = 0
    signature: tuple | None = None

    def like(self, **changes):
        return replace(self, **{"shape": (), "data": None, "name": "", "variable": False, "signature": None, **changes})


def array(data, dtype):
    """Strings are objects, each of them bytes."""
    return np.asarray(data, object if dtype == "string" else dtype)


def const(data, dtype="int32", **details):
    data = array(data, dtype)
    return Tensor(dtype, data.shape, data=data, **details)


def _camel(name):
    first, *rest = name.lower().split("_")
    return first + "".join(word.capitalize() for word in rest)


def _bytes(spec):
    if spec.dtype == "string":
        offsets = np.cumsum([4 * (spec.data.size + 2), *map(len, spec.data.flat)])
        return np.frombuffer(np.int32([spec.data.size, *offsets]).tobytes() + b"".join(spec.data.flat), np.uint8)
    raw = np.frombuffer(spec.data.tobytes(), np.uint8)
    if bits := _PACKED_BITS.get(spec.dtype):
        groups = np.pad(raw, (0, -len(raw) % (8 // bits))).reshape(-1, 8 // bits) & ((1 << bits) - 1)
        return (groups << np.arange(0, 8, bits)).sum(axis=1).astype(np.uint8)
    return raw


def _set_options(table, name, options):
    wanted = (_OPTION_TABLES.get(name, name.replace("_", "")) + "Options").lower()
    for field, union in _UNIONS.items():
        if kind := next((kind for kind in vars(union) if kind.lower() == wanted), None):
            values = getattr(schema, kind + "T")()
            for key, value in options.items():
                assert hasattr(values, _camel(key)), (name, key)
                named = key in _ENUMS and isinstance(value, str)
                setattr(values, _camel(key), getattr(_ENUMS[key], value.upper()) if named else value)
            setattr(table, field, values)
            setattr(table, field + "Type", getattr(union, kind))
            return
    assert not options, name


def _tensor_maps(names):
    maps = [schema.TensorMapT() for _ in names]
    for entry, (name, index) in zip(maps, names.items()):
        entry.name, entry.tensorIndex = name, index
    return maps


class Builder:
    """Tensors are referred to by their indices. `op` also takes a constant `Tensor`, or None for a missing input."""

    def __init__(self):
        self.specs, self.inputs = [], []
        self._tensors, self._operators, self._codes = [], [], []
        self._buffers, self._graphs, self._signatures = [schema.BufferT()], [None], []

    def tensor(self, spec):
        table = schema.TensorT()
        table.type, table.shape = getattr(schema.TensorType, spec.dtype.upper()), list(spec.shape)
        table.isVariable, table.shapeSignature = spec.variable, spec.signature
        if spec.block:
            q = table.quantization = schema.QuantizationParametersT()
            q.detailsType, q.details = schema.QuantizationDetails.BlockwiseQuantization, schema.BlockwiseQuantizationT()
            q.details.scales, q.details.zeroPoints = self.tensor(const(spec.scale, "float16")), -1
            q.details.blockSize, q.quantizedDimension = spec.block, spec.axis
        elif spec.scale is not None:
            q = table.quantization = schema.QuantizationParametersT()
            q.scale = np.ravel(spec.scale).astype(np.float32)
            q.zeroPoint, q.quantizedDimension = np.broadcast_to(spec.zero, q.scale.shape).astype(np.int64), spec.axis
        if spec.data is not None:
            table.buffer = len(self._buffers)
            self._buffers.append(schema.BufferT())
            self._buffers[-1].data = _bytes(spec)
        table.name = spec.name or f"tensor{len(self._tensors)}"
        self.specs.append(spec)
        self._tensors.append(table)
        return len(self._tensors) - 1

    def sparse(self, spec, block=()):
        """A constant matrix as compressed rows of single elements, or of dense blocks of the given shape."""
        height, width = block or (1, 1)
        cells = spec.data.reshape(-1, height, spec.shape[1] // width, width).swapaxes(1, 2)
        present = cells.any(axis=(2, 3))
        index = self.tensor(replace(spec, data=cells[present]))
        table = self._tensors[index].sparsity = schema.SparsityParametersT()
        table.traversalOrder, table.blockMap = list(range(2 + len(block))), list(range(len(block))) or None
        table.dimMetadata = [schema.DimensionMetadataT() for _ in table.traversalOrder]
        for level, size in zip(table.dimMetadata, (len(cells), 0, *block)):
            level.denseSize = size
        rows = table.dimMetadata[1]
        rows.format, rows.arraySegments, rows.arrayIndices = 1, schema.Int32VectorT(), schema.Uint8VectorT()
        rows.arraySegmentsType, rows.arraySegments.values = 1, [0, *np.cumsum(present.sum(axis=1)).tolist()]
        rows.arrayIndicesType, rows.arrayIndices.values = 3, np.nonzero(present)[1].tolist()
        return index

    def input(self, spec):
        self.inputs.append(self.tensor(spec))
        return self.inputs[-1]

    def op(self, name, /, inputs, outputs=None, custom=b"", intermediates=(), **options):
        """Add an operator. Its one output is by default typed and quantised as its first input is."""
        table = schema.OperatorT()
        table.inputs = [-1 if x is None else self.tensor(x) if isinstance(x, Tensor) else x for x in inputs]
        outputs = self.specs[table.inputs[0]].like() if outputs is None else outputs
        table.intermediates = [self.tensor(spec) for spec in intermediates] or None
        table.outputs = [self.tensor(spec) for spec in (outputs if isinstance(outputs, list) else [outputs])]
        if name not in self._codes:
            self._codes.append(name)
        table.opcodeIndex, table.customOptions = self._codes.index(name), list(custom) or None
        _set_options(table, name, options)
        self._operators.append(table)
        return list(table.outputs) if isinstance(outputs, list) else table.outputs[0]

    def subgraph(self, specs, function):
        """Add a graph and return its index. `function` takes its inputs, adds operators and returns its outputs."""
        outer = self.specs, self.inputs, self._tensors, self._operators
        self.specs, self.inputs, self._tensors, self._operators = [], [], [], []
        graph = self._graph(function(*map(self.input, specs)), f"graph{len(self._graphs)}")
        self._graphs.append(graph)
        self.specs, self.inputs, self._tensors, self._operators = outer
        return len(self._graphs) - 1

    def signature(self, key, inputs, outputs, graph=0):
        """`inputs` and `outputs` map names to tensors of that graph."""
        table = schema.SignatureDefT()
        table.signatureKey, table.subgraphIndex = key, graph
        table.inputs, table.outputs = _tensor_maps(inputs), _tensor_maps(outputs)
        self._signatures.append(table)

    def _graph(self, outputs, name):
        graph = schema.SubGraphT()
        graph.tensors, graph.operators, graph.name = self._tensors, self._operators, name
        graph.inputs, graph.outputs = self.inputs, outputs if isinstance(outputs, list) else [outputs]
        return graph

    def model(self, outputs):
        """The model as schema objects, which a test may alter before `pack`."""
        model = schema.ModelT()
        model.version, model.buffers, model.operatorCodes = 3, self._buffers, []
        model.subgraphs = [self._graph(outputs, "main"), *self._graphs[1:]]
        model.signatureDefs = self._signatures or None
        for name in self._codes:
            code = schema.OperatorCodeT()
            code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
            code.version = 2 if name == "BROADCAST_TO" else 1  # the first that LiteRT has
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
            code.customCode = None if hasattr(schema.BuiltinOperator, name) else name
            model.operatorCodes.append(code)
        return model

    def finish(self, outputs):
        return pack(self.model(outputs))


def pack(model):
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
