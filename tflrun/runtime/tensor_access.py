"""Describing, setting and getting a session's tensors, with the checks and the forms that LiteRT's users know."""

import operator
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from tflrun.core import limits
from tflrun.core.ir import STRING, Operand, Operator, Shape, type_name
from tflrun.errors import ArgumentTypeError, InputError, StateError
from tflrun.opencl import cuda
from tflrun.opencl.arrays import is_array, is_cuda
from tflrun.opencl.device import Device
from tflrun.opencl.tensor import Tensor
from tflrun.ops.strings import as_strings
from tflrun.runtime.session import Session


def declared(session: Session, index: int) -> Operand:
    try:
        x = session.graph.operands.get(operator.index(index))
    except TypeError:
        raise ArgumentTypeError(f"a tensor's index must be a whole number, not {type(index).__name__}") from None
    if x is None:
        raise InputError(f"there is no tensor {index!r}: the graph has {len(session.graph.operands)}")
    return x


def _reported(x: Operand) -> type:
    return np.bytes_ if x.dtype == STRING and not x.unsupported else x.dtype.type


def details(session: Session, index: int) -> dict[str, Any]:
    x = session.operand(index)
    q, shape, signature = x.quantization, x.shape, x.shape_signature or x.shape
    if not session.graph.operands[index].is_constant and (grown := session.backend.outer(shape)) != shape:
        shape, signature = grown, (grown[0], *signature[shape[:1] == (1,) :])
    return {
        "name": x.name,
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(signature, np.int32),
        "dtype": _reported(x),
        "quantization": (x.scale, x.zero_point),
        "quantization_parameters": {
            "scales": np.array(q.scales if q else [], np.float32),
            "zero_points": np.array(q.zero_points if q else [], np.int32),
            "quantized_dimension": q.axis if q else 0,
            "block_size": q.block_size if q else 0,
        },
        "sparsity_parameters": deepcopy(x.sparsity) or {},
    }


def operator_details(op: Operator) -> dict[str, Any]:
    return {
        "index": op.index,
        "op_name": op.name,
        "inputs": np.array([x.index if x else -1 for x in op.operands], np.int32),
        "outputs": np.array([x.index for x in op.outputs], np.int32),
        "operand_types": [*map(_reported, op.inputs)],
        "result_types": [*map(_reported, op.outputs)],
    }


def resize(session: Session, index: int, tensor_size: Any, strict: bool = False) -> None:
    """Many scripts resize outputs too. That has no effect, since their shapes follow from those of the inputs."""
    try:
        size = np.array(tensor_size, np.int64)
    except TypeError:
        raise ArgumentTypeError(f"a shape must be a list of lengths, not {tensor_size!r}") from None
    except (ValueError, OverflowError):
        size = np.array(-1)
    if size.ndim != 1:
        raise InputError(f"a shape must be a list of lengths, not {tensor_size!r}")
    try:
        x, shape = declared(session, index), tuple(size.tolist())
    except InputError as error:
        raise StateError(str(error)) from None
    if len(shape) > limits.MOST_AXES or not all(0 <= length < 2**31 for length in shape):
        raise StateError(f"'{x.name}' cannot take the shape {list(shape)}")
    signature = x.shape_signature or (session.operand(x.index) if strict else x).shape
    if strict and (len(shape) != len(signature) or any(old not in (-1, new) for old, new in zip(signature, shape))):
        raise StateError(
            f"a strict resize of '{x.name}' to {list(shape)} must keep the fixed axes of {list(signature)}"
        )
    if x.index in session.shapes or x.is_variable:
        session.resize(x.index, shape)
    elif x.is_constant and shape != x.shape:
        raise StateError(f"tensor {index} ('{x.name}') is a constant, which cannot be resized")


def misfits(session: Session, arrays: Mapping[int, Any]) -> dict[int, Shape]:
    """The shapes that inputs need for these arrays. A resize ends the state, so what none would help is refused now."""
    found, backend = {}, session.backend
    for index, array in arrays.items():
        x = session.graph.operands[index]
        shape = own = session.shapes.get(index, x.shape)
        if array.shape != backend.outer(own):
            shape = found[index] = backend.inner(array.shape, own)
        if not x.unsupported:
            _fitting(session, index, array, x.dtype, backend.outer(shape))
    return found


def as_array(value: Any, device: Device | None = None) -> Any:
    """A NumPy array or a `pyopencl.array.Array`. A CUDA array is copied to the device."""
    if isinstance(value, np.ndarray) or is_array(value):
        return value
    if device and is_cuda(value):
        return cuda.to_opencl(value, device.shared_queue)
    try:
        return (
            np.from_dlpack(value)
            if hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
            else np.asarray(value)
        )
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"NumPy cannot view this {type(value).__name__}: {error}") from None


def put(session: Session, index: int, value: Any) -> None:
    tensor = session.inputs.get(index) if type(index) is int else None
    if tensor is None:
        x = declared(session, index)
        computed = session.first and x.index in session.outputs and x.index in session.first.runnable.outputs
        if x.index not in session.shapes and not x.is_variable and not computed:
            raise InputError(f"tensor {index} cannot be set; the inputs are {list(session.graph.inputs)}")
        tensor = _tensor(session, x, "set_tensor")
    view = tensor.view
    if view is not None and type(value) is np.ndarray and value.shape == view.shape and value.dtype == view.dtype:
        view[...], tensor.on_device = value, False
        return
    tensor.write(_fitting(session, index, value, tensor.dtype, session.backend.outer(tensor.shape[1:])))


def _fitting(session: Session, index: int, value: Any, dtype: np.dtype, shape: Shape) -> Any:
    if dtype.hasobject and value.dtype.kind in "SUO":
        value = as_strings(value)
    if value.shape != shape or value.dtype != dtype:
        raise InputError(
            f"input {index} ('{session.graph.operands[index].name}') must be {type_name(dtype)}{list(shape)}, "
            f"not {type_name(value.dtype)}{list(value.shape)}"
        )
    return value


def memory(session: Session, index: int, call: str) -> np.ndarray:
    """A tensor's bytes on the host. Those of an input or a variable are what the next invocation reads."""
    x = session.graph.operands[index] if type(index) is int and index in session.outputs else declared(session, index)
    if x.stored is not None and not x.is_variable and x.index not in session.shapes:
        return x.value
    tensor = _tensor(session, x, call)
    return tensor.read().reshape(session.backend.outer(tensor.shape[1:]))


def _tensor(session: Session, x: Operand, call: str) -> Tensor:
    index = x.index
    if x.is_variable and session.allocated:
        return session.variable(index)
    if not x.is_variable and (tensor := (session.inputs if index in session.shapes else session.outputs).get(index)):
        return tensor
    if not session.allocated and session.graph.index:
        raise InputError(f"subgraph {session.graph.index} has no tensors until a signature runner has run it")
    if not session.allocated:
        raise InputError(f"call allocate_tensors before {call}")
    if x.index in session.graph.outputs:
        raise InputError(f"the shape of tensor {index} depends on the inputs: call invoke first")
    if x.unsupported:
        raise InputError(f"tensor {index} is of type {x.unsupported}, which cannot be read")
    if x.index in session.graph.producers():
        raise InputError(
            f"tensor {index} is an intermediate: set experimental_preserve_all_tensors to read it, "
            "or TFLRUN_PRESERVE_ALL_TENSORS=1 in the environment"
        )
    if x.size:
        raise InputError(f"tensor {index} has no value: no operator writes it")
    return session.backend.zeros(x.shape, x.dtype)


def get(session: Session, index: int) -> Any:
    """A copy. As in LiteRT, that of a number without axes is a NumPy scalar."""
    tensor = session.outputs.get(index) if type(index) is int else None
    if tensor is not None and tensor.view is not None and not tensor.on_device:
        return tensor.view.copy()
    if tensor is not None and (tensor.direct or tensor.lender) and tensor.on_device and index not in session.shapes:
        return tensor.fetch().reshape(session.backend.outer(tensor.shape[1:]))
    array = memory(session, index, "get_tensor")
    return array.copy() if array.ndim or array.dtype.hasobject else array[()]


def on_device(session: Session, index: int) -> Any:
    """A copy of an output as a `pyopencl.array.Array`."""
    if not session.allocated:
        raise InputError("call allocate_tensors before get_device_tensor")
    tensor, device = session.outputs.get(declared(session, index).index), session.device
    if tensor is None or device is None or tensor.dtype.hasobject:
        raise InputError(f"tensor {index!r} is not an output that is on an OpenCL device")
    return tensor.device_array(device, session.backend.outer(tensor.shape[1:]))
