"""Describing, setting and getting a session's tensors, with the checks and the forms that LiteRT's users know."""

from copy import deepcopy
from typing import Any

import numpy as np

from tflrun import device as driver
from tflrun import limits
from tflrun.errors import InputError, StateError
from tflrun.executor import Executor
from tflrun.ir import Operand, Operator, Shape
from tflrun.resident import Resident, place
from tflrun.runners import Slot, on_host
from tflrun.session import Session


def batched(session: Session, shape: Shape) -> Shape:
    batch = session.backend.settings.batch
    return shape if batch == 1 else (batch, *shape[shape[:1] == (1,) :])


def declared(session: Session, index: int) -> Operand:
    if not hasattr(index, "__index__") or (x := session.graph.operands.get(index.__index__())) is None:
        raise InputError(f"there is no tensor {index!r}: the graph has {len(session.graph.operands)}")
    return x


def _settable(session: Session, index: int) -> Operand:
    x = declared(session, index)
    if x.index not in session.graph.inputs and not x.is_variable:
        raise InputError(
            f"tensor {index} is neither an input nor a variable; the inputs are {list(session.graph.inputs)}"
        )
    return x


def details(session: Session, index: int) -> dict[str, Any]:
    x = session.operand(index)
    q, shape, signature = x.quantization, x.shape, x.shape_signature or x.shape
    if session.graph.operands[index].data is None and (grown := batched(session, shape)) != shape:
        shape, signature = grown, (grown[0], *signature[shape[:1] == (1,) :])
    block = q.block_size if q else 0
    return {
        "name": x.name,
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(signature, np.int32),
        "dtype": x.dtype.type,
        "quantization": (x.scale, x.zero_point),
        "quantization_parameters": {
            "scales": np.array(q.scales if q else [], np.float32),
            "zero_points": np.array(q.zero_points if q else [], np.int32),
            "quantized_dimension": q.axis if q else 0,
            "block_size": block,
        },
        "sparsity_parameters": deepcopy(x.sparsity) or {},
    }


def operator_details(op: Operator) -> dict[str, Any]:
    return {
        "index": op.index,
        "op_name": op.name,
        "inputs": np.array([x.index if x else -1 for x in op.operands], np.int32),
        "outputs": np.array([x.index for x in op.outputs], np.int32),
        "operand_types": [x.dtype.type for x in op.inputs],
        "result_types": [x.dtype.type for x in op.outputs],
    }


def resize(session: Session, index: int, tensor_size: Any, strict: bool = False) -> None:
    x = _settable(session, index)
    try:
        size = np.array(tensor_size, np.int32)
    except (TypeError, ValueError, OverflowError):
        size = np.array(-1)
    if size.ndim != 1 or size.size > limits.MOST_AXES or size.min(initial=0) < 0:
        raise InputError(f"a shape must be a list of lengths, not {tensor_size!r}")
    shape, signature = tuple(size.tolist()), x.shape_signature or x.shape
    if strict and (len(shape) != len(signature) or any(old not in (-1, new) for old, new in zip(signature, shape))):
        raise StateError(
            f"a strict resize of '{x.name}' to {list(shape)} must keep the fixed axes of {list(signature)}"
        )
    session.resize(x.index, shape)


def _require_allocation(session: Session, call: str) -> None:
    if session.first is None:
        raise InputError(f"call allocate_tensors before {call}")


def as_array(value: Any) -> Any:
    if isinstance(value, np.ndarray) or driver.is_array(value):
        return value
    try:
        return (
            np.from_dlpack(value)
            if hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
            else np.asarray(value)
        )
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"NumPy cannot view this {type(value).__name__}: {error}") from None


def put(session: Session, index: int, value: Any) -> None:
    x: Slot | Operand | None = session.inputs.get(index) if type(index) is int else None
    if isinstance(x, Slot):
        shape = batched(session, x.shape[1:])
    else:
        index = _settable(session, index).index
        _require_allocation(session, "set_tensor")
        x = session.operand(index)
        shape = batched(session, x.shape)
    if value.dtype != x.dtype or value.shape != shape:
        raise InputError(
            f"input {index} ('{session.graph.operands[index].name}') must be {x.dtype.name}{list(shape)}, "
            f"not {value.dtype.name}{list(value.shape)}"
        )
    session.put(index, value)


def memory(session: Session, index: int, call: str) -> np.ndarray:
    """A tensor's bytes on the host. Those of an input or a variable are what the next invocation reads."""
    if type(index) is not int or (tensor := session.outputs.get(index)) is None or index in session.shapes:
        x = declared(session, index)
        if not session.graph.index or x.data is None:
            _require_allocation(session, call)
        if x.data is not None and x.index not in session.inputs:
            return x.data
        tensor = (
            session.variable(x.index) if x.is_variable else session.inputs.get(x.index, session.outputs.get(x.index))
        )
        if tensor is None and x.index in session.graph.outputs:
            raise InputError(f"the shape of tensor {index} depends on the inputs: call invoke first")
        if tensor is None:
            raise InputError(f"tensor {index} is an intermediate: set experimental_preserve_all_tensors to read it")
    array = on_host(tensor)
    return array.reshape(batched(session, array.shape[1:]))


def get(session: Session, index: int) -> Any:
    """A copy. As in LiteRT, that of a tensor without axes is a NumPy scalar."""
    array = memory(session, index, "get_tensor")
    return array.copy() if array.ndim else array[()]


def on_device(session: Session, index: int) -> Any:
    """A copy of an output as a `pyopencl.array.Array`."""
    _require_allocation(session, "get_device_tensor")
    tensor, device = session.outputs.get(declared(session, index).index), session.device
    if tensor is None or device is None:
        raise InputError(f"tensor {index!r} is not an output that is on an OpenCL device")
    shape = batched(session, tensor.shape[1:])
    if isinstance(tensor, Slot) and isinstance(tensor.runner, Executor) and not tensor.is_input:
        return tensor.runner.device_output(tensor.position, shape)
    source = tensor if isinstance(tensor, Resident) else Resident.upload(device, on_host(tensor))
    with driver.driver_errors("copying an output"):
        array = driver.array_type()(source.lease.queue, shape, tensor.dtype)
        place(array.queue, array.base_data, [(0, source)])
        array.queue.finish()
    return array
