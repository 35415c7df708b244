"""LiteRT's `Interpreter`, on OpenCL."""

import enum
import os
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from tflrun import device as driver
from tflrun import loader
from tflrun.device import Device
from tflrun.errors import InputError, StateError
from tflrun.executor import Executor
from tflrun.ir import Graph, Operand, Shape
from tflrun.session import Session, Stage, choose_device
from tflrun.settings import Settings


class OpResolverType(enum.Enum):
    """LiteRT's kernel sets. Whichever is named, tflrun computes what BUILTIN_REF does."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def _with_all_outputs(graph: Graph) -> Graph:
    written = [operand.index for op in graph.operators for operand in op.outputs]
    return replace(graph, outputs=tuple(dict.fromkeys([*graph.outputs, *written])))


class Interpreter:
    """Runs a .tflite model. The arguments up to `device` are LiteRT's; delegates and threads have no effect.

    Args:
        device: "auto", "gpu", "cpu", "numpy" or part of a device's name. The default is `TFLRUN_DEVICE` or "auto".
        precision: "exact", or "fast" to let float convolutions round their factors to tf32.
        batch_size: run this many independent samples at once. A leading axis of 1 grows to hold them;
            a tensor without one gets a new first axis.
        kernels: "tuned", "simple" or "simple:OPERATOR,...". The default is `TFLRUN_KERNELS` or "tuned".
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Any = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Any = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        device: str | Device | None = None,
        precision: str = "exact",
        batch_size: int | None = None,
        kernels: str | None = None,
    ) -> None:
        if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
            raise InputError(f"num_threads must be a whole number of at least 1, not {num_threads!r}")
        if getattr(experimental_op_resolver_type, "name", None) not in OpResolverType.__members__:
            raise InputError(f"{experimental_op_resolver_type!r} is not an OpResolverType")
        settings = Settings.parse(kernels, precision, batch_size)
        if model_path and model_content:
            raise InputError("give either model_path or model_content, not both")
        if model_path:
            self._model = loader.load_file(model_path)
        elif model_content:
            self._model = loader.load_bytes(bytes(model_content))
        else:
            raise InputError("model_path or model_content must be given, and not be empty")
        self._graph = self._model.graphs[0]
        graph = _with_all_outputs(self._graph) if experimental_preserve_all_tensors else self._graph
        self._session = Session(graph, choose_device(device), settings)
        self._lock = threading.Lock()
        self._input_positions = {index: position for position, index in enumerate(graph.inputs)}
        self._output_positions = {index: position for position, index in enumerate(graph.outputs)}

    @property
    def device_name(self) -> str:
        """The name of the OpenCL device, or "numpy"."""
        return self._session.device.name if self._session.device else "numpy"

    @property
    def context(self) -> Any:
        """The `pyopencl.Context` to which device arrays must belong, or None on NumPy."""
        return self._session.device and self._session.device.context

    def allocate_tensors(self) -> None:
        """Infer shapes, plan, build kernels and allocate memory, unless these input shapes were seen before."""
        with self._lock:
            self._session.allocate()

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self._details(index) for index in self._graph.inputs]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [self._details(index) for index in self._graph.outputs]

    def get_tensor_details(self) -> list[dict[str, Any]]:
        return [self._details(index) for index in self._graph.operands]

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        """Give an input a new shape, after which `allocate_tensors` is due. With a batch, it is one sample's shape."""
        operand = self._operand(self._input_index(input_index))
        size = np.asarray(tensor_size)
        if size.ndim != 1 or (size.size and (size.dtype.kind not in "iu" or size.min() < 0)):
            raise InputError(f"a shape must be a list of lengths, not {tensor_size!r}")
        shape, signature = tuple(size.tolist()), operand.shape_signature or operand.shape
        if strict and (len(shape) != len(signature) or any(old not in (-1, new) for old, new in zip(signature, shape))):
            raise StateError(
                f"a strict resize of '{operand.name}' to {list(shape)} must keep the fixed axes of {list(signature)}"
            )
        with self._lock:
            self._session.resize(operand.index, shape)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy an input from anything that NumPy can view, or from a `pyopencl.array.Array`."""
        index = self._input_index(tensor_index)
        if not isinstance(value, np.ndarray) and not driver.is_array(value):
            value = np.asarray(value)
        with self._lock:
            stage = self._allocated("set_tensor")
            operand = stage.graph.operands[index]
            shape = self._batched(operand.shape)
            if value.dtype != operand.dtype or value.shape != shape:
                raise InputError(
                    f"input {index} ('{operand.name}') must be {operand.dtype.name}{list(shape)}, "
                    f"not {value.dtype.name}{list(value.shape)}"
                )
            stage.runner.put(self._input_positions[index], value)

    def invoke(self) -> None:
        with self._lock:
            if self._session.first is None:
                raise StateError("call allocate_tensors before invoke")
            self._session.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        """A copy of an output, an input or a constant."""
        if subgraph_index != 0:
            raise InputError(f"only the tensors of subgraph 0 can be read, not of {subgraph_index!r}")
        with self._lock:
            first, last = self._allocated("get_tensor"), self._session.last
            if last is not None and (position := self._output_positions.get(tensor_index)) is not None:
                array = last.runner.output(position)
            elif (position := self._input_positions.get(tensor_index)) is not None:
                array = first.runner.input(position)
            elif (data := self._operand(tensor_index).data) is not None:
                return data.copy()
            elif tensor_index in self._output_positions:
                raise InputError(f"the shape of tensor {tensor_index} depends on the inputs: call invoke first")
            else:
                raise InputError(
                    f"tensor {tensor_index} is an intermediate: set experimental_preserve_all_tensors to read it"
                )
            return array.reshape(self._batched(array.shape[1:])).copy()

    def get_device_tensor(self, tensor_index: int) -> Any:
        """A copy of an output as a `pyopencl.array.Array`, made without a trip through the host."""
        with self._lock:
            self._allocated("get_device_tensor")
            last = self._session.last
            if last is None or not isinstance(last.runner, Executor) or tensor_index not in self._output_positions:
                raise InputError(f"tensor {tensor_index!r} is not an output that is on an OpenCL device")
            shape = self._batched(last.graph.operands[tensor_index].shape)
            return last.runner.device_output(self._output_positions[tensor_index], shape)

    def _allocated(self, call: str) -> Stage:
        if self._session.first is None:
            raise InputError(f"call allocate_tensors before {call}")
        return self._session.first

    def _batched(self, shape: Shape) -> Shape:
        batch = self._session.settings.batch
        return shape if batch == 1 else (batch, *shape[shape[:1] == (1,) :])

    def _input_index(self, index: int) -> int:
        if index not in self._input_positions:
            raise InputError(
                f"tensor {self._operand(index).index} is not an input; the inputs are {list(self._graph.inputs)}"
            )
        return index

    def _operand(self, index: int) -> Operand:
        """The operand with the best shape that is known by now."""
        if index not in self._graph.operands:
            raise InputError(f"there is no tensor {index!r}: the model has {len(self._graph.operands)}")
        session, operand = self._session, self._graph.operands[index]
        if index in session.shapes:
            return replace(operand, shape=session.shapes[index])
        stage = session.last or session.first
        return stage.graph.operands.get(index, operand) if stage else operand

    def _details(self, index: int) -> dict[str, Any]:
        operand = self._operand(index)
        q = operand.quantization
        shapes = operand.shape, operand.shape_signature or operand.shape
        if self._graph.operands[index].data is None:
            batched = self._batched(operand.shape)
            shapes = (
                batched,
                shapes[1] if batched == operand.shape else (batched[0], *shapes[1][operand.shape[:1] == (1,) :]),
            )
        return {
            "name": operand.name,
            "index": index,
            "shape": np.array(shapes[0], np.int32),
            "shape_signature": np.array(shapes[1], np.int32),
            "dtype": operand.dtype.type,
            "quantization": (operand.scale, operand.zero_point),
            "quantization_parameters": {
                "scales": np.array(q.scales if q else [], np.float32),
                "zero_points": np.array(q.zero_points if q else [], np.int32),
                "quantized_dimension": q.axis if q else 0,
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }
