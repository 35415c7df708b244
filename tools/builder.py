"""Writes real .tflite files from a few lines of Python, with LiteRT's schema."""

from dataclasses import dataclass, replace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

_OPTION_TABLES = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "SPACE_TO_BATCH_ND": "SpaceToBatchND",
    "BATCH_TO_SPACE_ND": "BatchToSpaceND",
    "BATCH_MATMUL": "BatchMatMul",
    **dict.fromkeys(("MEAN", "SUM", *(f"REDUCE_{x}" for x in ("MAX", "MIN", "PROD", "ANY", "ALL"))), "Reducer"),
}
_ENUMS = {
    "padding": schema.Padding,
    "fused_activation_function": schema.ActivationFunctionType,
    "output_type": schema.TensorType,
    "out_type": schema.TensorType,
}


@dataclass(frozen=True)
class Tensor:
    """A tensor to be. With `data` it is a constant; a vector of scales runs along `axis`."""

    dtype: str = "float32"
    shape: tuple = ()
    scale: object = None
    zero: object = 0
    axis: int = 0
    data: object = None
    name: str = ""

    def like(self, **changes):
        return replace(self, **{"shape": (), "data": None, "name": "", **changes})


def const(data, dtype="int32", **details):
    data = np.asarray(data, dtype)
    return Tensor(dtype, data.shape, data=data, **details)


def _camel(name):
    first, *rest = name.lower().split("_")
    return first + "".join(word.capitalize() for word in rest)


class Builder:
    """Tensors are referred to by their indices. `op` also takes a constant `Tensor`, or None for a missing input."""

    def __init__(self):
        self.specs, self.inputs = [], []
        self._tensors, self._operators, self._codes = [], [], []
        self._buffers = [schema.BufferT()]

    def tensor(self, spec):
        table = schema.TensorT()
        table.name = spec.name or f"tensor{len(self._tensors)}"
        table.type, table.shape = getattr(schema.TensorType, spec.dtype.upper()), list(spec.shape)
        if spec.scale is not None:
            q = table.quantization = schema.QuantizationParametersT()
            q.scale = np.ravel(spec.scale).astype(np.float32)
            q.zeroPoint, q.quantizedDimension = np.broadcast_to(spec.zero, q.scale.shape).astype(np.int64), spec.axis
        if spec.data is not None:
            table.buffer = len(self._buffers)
            self._buffers.append(schema.BufferT())
            self._buffers[-1].data = np.frombuffer(spec.data.tobytes(), np.uint8)
        self.specs.append(spec)
        self._tensors.append(table)
        return len(self._tensors) - 1

    def input(self, spec):
        self.inputs.append(self.tensor(spec))
        return self.inputs[-1]

    def op(self, name, inputs, outputs=None, custom=b"", **options):
        """Add an operator. Its one output is by default typed and quantised as its first input is."""
        table = schema.OperatorT()
        table.inputs = [-1 if x is None else self.tensor(x) if isinstance(x, Tensor) else x for x in inputs]
        outputs = outputs or self.specs[table.inputs[0]].like()
        table.outputs = [self.tensor(spec) for spec in (outputs if isinstance(outputs, list) else [outputs])]
        if name not in self._codes:
            self._codes.append(name)
        table.opcodeIndex, table.customOptions = self._codes.index(name), list(custom) or None
        kind = _OPTION_TABLES.get(name, name.title().replace("_", "")) + "Options"
        if hasattr(schema.BuiltinOptions, kind):
            table.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            table.builtinOptions = getattr(schema, kind + "T")()
        for key, value in options.items():
            assert hasattr(table.builtinOptions, _camel(key)), (name, key)
            setattr(table.builtinOptions, _camel(key), getattr(_ENUMS[key], value.upper()) if key in _ENUMS else value)
        self._operators.append(table)
        return list(table.outputs) if isinstance(outputs, list) else table.outputs[0]

    def model(self, outputs):
        """The model as schema objects, which a test may alter before `pack`."""
        graph = schema.SubGraphT()
        graph.tensors, graph.operators, graph.name = self._tensors, self._operators, "main"
        graph.inputs, graph.outputs = self.inputs, outputs if isinstance(outputs, list) else [outputs]
        model = schema.ModelT()
        model.version, model.subgraphs, model.buffers, model.operatorCodes = 3, [graph], self._buffers, []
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
