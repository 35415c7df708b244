"""LiteRT's `Interpreter`, on OpenCL."""

import copy
import ctypes
import enum
import mmap
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from tflrun import loader
from tflrun.compiler.options import Options
from tflrun.core.ir import ModelFile
from tflrun.errors import ArgumentTypeError, InputError, StateError
from tflrun.opencl import cuda
from tflrun.opencl.device import Device
from tflrun.runtime import composites, tensor_access
from tflrun.runtime.backend import Backend, choose_device
from tflrun.runtime.open_model import OpenModel


class OpResolverType(enum.Enum):
    """LiteRT's kernel sets. Whichever is named, tflrun computes what BUILTIN_REF does."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Delegate:
    """Stands for one of LiteRT's delegates. Its library must load, as there, but it is never used."""

    def __init__(self, library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> None:
        self._library = ctypes.CDLL(os.fspath(library))


def load_delegate(library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Delegate:
    return Delegate(library, options)


class SignatureRunner:
    """Runs one signature of a model: arrays in by name, and a dictionary of arrays out."""

    def __init__(self, interpreter: "Interpreter | None" = None, signature_key: str | None = None) -> None:
        if interpreter is None:
            raise InputError("a SignatureRunner needs an interpreter")
        signatures = interpreter._model.signatures
        if signature_key is None or signature_key not in signatures:
            raise InputError(f"the model has no signature {signature_key!r}; it has {list(signatures)}")
        self._open_model, self._signature = interpreter._open_model, signatures[signature_key]
        self._subgraph_index = self._signature.graph  # ai-edge-quantizer reads it
        self._session = self._open_model.session(self._subgraph_index)

    def __call__(self, /, **kwargs: Any) -> dict[str, np.ndarray]:
        """Resize the inputs to fit the arrays, allocate if that is needed, and invoke."""
        inputs, session = self._signature.inputs, self._session
        if kwargs.keys() != inputs.keys():
            raise InputError(f"the signature takes the inputs {list(inputs)}, not {list(kwargs)}")
        arrays = {inputs[name]: tensor_access.as_array(value, session.device) for name, value in kwargs.items()}
        with self._open_model.lock:
            if misfits := tensor_access.misfits(session, arrays):
                self._open_model.refuse_views("a resize")
                for index, shape in misfits.items():
                    tensor_access.resize(session, index, shape)
            session.allocate()
            for index, array in arrays.items():
                tensor_access.put(session, index, array)
            session.invoke()
            return {name: tensor_access.get(session, i) for name, i in self._signature.outputs.items()}

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return {name: tensor_access.details(self._session, index) for name, index in self._signature.inputs.items()}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return {name: tensor_access.details(self._session, index) for name, index in self._signature.outputs.items()}


class Interpreter:
    """Runs a .tflite model. The arguments up to `device` are LiteRT's; delegates and threads have no effect.

    Args:
        device: "auto", "gpu", "cpu", "numpy" or part of a device's name; "gpu:1" is the second GPU.
            The default is `TFLRUN_DEVICE` or "auto".
        precision: "exact"; "fast" lets float matrix products round their factors to tf32; "half" stores weights and
            activations as float16, and raises an error if one overflows. Integer models are bit-exact in each.
        batch_size: run this many independent samples at once. A leading axis of 1 grows to hold them;
            a tensor without one gets a new first axis.
        kernels: "tuned", "portable" (those that any maker's GPU gets), "simple" or "simple:OPERATOR,...".
            The default is `TFLRUN_KERNELS` or "tuned".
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
        options = Options.parse(kernels, precision, batch_size)
        if not isinstance(model_path, str | bytes | os.PathLike | None):
            raise ArgumentTypeError(f"model_path must be a path, not {type(model_path).__name__}")
        if not isinstance(model_content, bytes | bytearray | memoryview | mmap.mmap | ModelFile | None):
            raise ArgumentTypeError(f"model_content must be bytes, not {type(model_content).__name__}")
        if model_path and model_content:
            raise InputError("give either model_path or model_content, not both")
        if model_path:
            self._model = loader.load_file(model_path)
        elif isinstance(model_content, ModelFile):  # from the rest of tflrun, which has read it already
            self._model = model_content
        elif model_content:
            self._model = loader.load_bytes(bytes(model_content))
        else:
            raise InputError("model_path or model_content must be given, and not be empty")
        self._graph = self._model.graphs[0]
        chosen = choose_device(device)
        backend = Backend(chosen.portable if chosen and options.portable else chosen, options, self._model.content)
        preserve = experimental_preserve_all_tensors or os.environ.get("TFLRUN_PRESERVE_ALL_TENSORS") == "1"
        self._open_model = OpenModel(self._model, backend, preserve)
        self._session = self._open_model.session(0)
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points

    def _with_graphs(self, model: ModelFile) -> Self:
        """One with the same device and options, for other graphs over the same file."""
        other = copy.copy(self)
        other._model, other._graph = model, model.graphs[0]
        other.open_model = other._open_model = OpenModel(model, self._open_model.backend)
        other._session = other._open_model.session(0)
        return other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model's device memory now. Nothing can run afterwards."""
        self._open_model.close()

    @cached_property  # so that a subclass written for LiteRT may have attributes of these names
    def device_name(self) -> str:
        """The name of the OpenCL device, or "numpy"."""
        return self._session.device.name if self._session.device else "numpy"

    @cached_property
    def context(self) -> Any:
        """The `pyopencl.Context` to which device arrays must belong, or None on NumPy."""
        return self._session.device and self._session.device.context

    @cached_property
    def open_model(self) -> OpenModel:
        """The runtime behind it, for the rest of tflrun. It is no part of the stable interface."""
        return self._open_model

    def allocate_tensors(self) -> None:
        """Infer shapes, plan, build kernels and allocate memory, unless these input shapes were seen before."""
        with self._open_model.lock:
            self._open_model.refuse_views("allocate_tensors")
            self._session.allocate()

    def num_subgraphs(self) -> int:
        return len(self._model.graphs)

    def get_input_details(self) -> list[dict[str, Any]]:
        return [tensor_access.details(self._session, index) for index in self._graph.inputs]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [tensor_access.details(self._session, index) for index in self._graph.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        session = self._open_model.session(subgraph_index)
        return [tensor_access.details(session, index) for index in session.graph.operands]

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> dict[str, Any]:
        session = self._open_model.session(subgraph_index)
        return tensor_access.details(session, tensor_access.declared(session, tensor_index).index)

    def _get_op_details(self, op_index: int) -> dict[str, Any]:
        if op_index not in range(len(self._graph.operators)):
            raise InputError(f"there is no operator {op_index!r}: the graph has {len(self._graph.operators)}")
        return tensor_access.operator_details(self._graph.operators[op_index])

    def _get_ops_details(self) -> list[dict[str, Any]]:
        return [tensor_access.operator_details(op) for op in self._graph.operators]

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(s.inputs), "outputs": dict(s.outputs)} for key, s in self._model.signatures.items()
        }

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": list(s.inputs), "outputs": list(s.outputs)} for key, s in self._model.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """The key may be left out if the model has exactly one signature."""
        keys = list(self._model.signatures)
        if signature_key is None and len(keys) != 1:
            raise InputError(f"give a signature_key: the model has {len(keys)} signatures, {keys}")
        return SignatureRunner(self, keys[0] if signature_key is None else signature_key)

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        """Give an input a new shape, after which `allocate_tensors` is due. With a batch, it is one sample's shape."""
        with self._open_model.lock:
            self._open_model.refuse_views("resize_tensor_input")
            tensor_access.resize(self._session, input_index, tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy an input or a variable from anything that NumPy can view, a `pyopencl.array.Array` or a CUDA array."""
        if type(value) is not np.ndarray:
            value = tensor_access.as_array(value, self._session.device)
        with self._open_model.lock:
            tensor_access.put(self._session, tensor_index, value)

    def invoke(self) -> None:
        with self._open_model.lock:
            if not self._session.allocated:
                raise StateError("call allocate_tensors before invoke")
            if self._open_model.views:
                self._open_model.refuse_views("invoke")
            self._session.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        """A copy of an output, an input, a variable or a constant."""
        with self._open_model.lock:
            session = composites.replayed(self._open_model, subgraph_index) if subgraph_index else self._session
            return tensor_access.get(session, tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that gives a view of the tensor. None may be alive during `invoke`, an allocation or a resize."""
        return lambda: self._open_model.lend(lambda: tensor_access.memory(self._session, tensor_index, "tensor()"))

    def get_device_tensor(self, tensor_index: int, out: Any = None) -> Any:
        """A copy of an output without a trip through the host: a `pyopencl.array.Array`, or the CUDA array `out`."""
        with self._open_model.lock:
            array = tensor_access.on_device(self._session, tensor_index)
            return array if out is None else cuda.fill(out, array)

    def reset_all_variables(self) -> None:
        """Start the states of recurrent layers anew. Resource variables keep their values, as in LiteRT."""
        with self._open_model.lock:
            self._open_model.variables.reset()


class InterpreterWithCustomOps(Interpreter):
    """LiteRT's registerers are C++, so they have no effect: define the operators with `tflrun.register_operator`."""

    def __init__(self, custom_op_registerers: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
