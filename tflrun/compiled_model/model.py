"""`CompiledModel`: a model's signatures, run from tensor buffers to tensor buffers."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

from tflrun import loader
from tflrun.compiled_model.binding import PLAIN, Binder, Buffers, Mode, cached
from tflrun.compiled_model.options import Environment, HardwareAccelerator, Options
from tflrun.compiled_model.tensor_buffer import TensorBuffer, move_to
from tflrun.compiler import options as planning
from tflrun.core.ir import ModelFile, Operand, Signature, type_name
from tflrun.errors import InputError, StateError
from tflrun.opencl.device import Device
from tflrun.opencl.heap import Heap
from tflrun.runtime import tensor_access
from tflrun.runtime.backend import Backend, choose_device
from tflrun.runtime.open_model import OpenModel
from tflrun.runtime.tiers import Variety

_NO_SIGNATURE = "<placeholder signature>"  # LiteRT's key for the main graph of a file without signatures
_HOST_MEMORY = 1  # LiteRT's number for a kind of buffer


class CompiledModel:
    """Make one with `from_file` or `from_buffer`. The keywords are `Interpreter`'s.

    A buffer may be both an input and an output of a run, and may pass between signatures.
    """

    def __init__(
        self,
        model: ModelFile,
        environment: Environment | None = None,
        *,
        device: str | Device | None = None,
        precision: str = "exact",
        kernels: str | None = None,
    ) -> None:
        options, chosen = planning.Options.parse(kernels, precision), choose_device(device)
        chosen = chosen.portable if chosen and options.portable else chosen
        self._open_model = OpenModel(model, Backend(chosen, options, model.content))
        self.environment = environment or Environment.create()
        self.device_name = chosen.name if chosen else "numpy"
        main = model.graphs[0]
        named = ({main.operands[i].name: i for i in side} for side in (main.inputs, main.outputs))
        self._signatures = dict(model.signatures) or {_NO_SIGNATURE: Signature(0, *named)}
        self._heap = Heap(chosen) if chosen else None
        self._binders: dict[int, Binder] = {}  # by their graphs
        self._variety = Variety()
        self._calls: dict[Hashable, Callable[[], None]] = {}  # by their arguments

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str],
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
        **keywords: Any,
    ) -> Self:
        _check_options(hardware_accel, options)
        return cls(loader.load_file(model_path), environment, **keywords)

    @classmethod
    def from_buffer(
        cls,
        model_data: bytes,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
        **keywords: Any,
    ) -> Self:
        _check_options(hardware_accel, options)
        return cls(loader.load_bytes(bytes(model_data)), environment, **keywords)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model's device memory now. Its buffers can still be read."""
        self._open_model.close()
        self._calls.clear()
        self._binders.clear()
        self._heap = None

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {key: {"inputs": list(s.inputs), "outputs": list(s.outputs)} for key, s in self._signatures.items()}

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        return {"key": (key := self._key(index)), **self.get_signature_list()[key]}

    def get_num_signatures(self) -> int:
        return len(self._signatures)

    def get_signature_index(self, key: str) -> int:
        """-1 if there is no such signature."""
        return list(self._signatures).index(key) if key in self._signatures else -1

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Any]:
        return _details(self._inputs(signature_key), self._signature(signature_key).inputs)

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Any]:
        return _details(self._outputs(signature_key), self._signature(signature_key).outputs)

    def get_input_buffer_requirements(self, input_index: int, signature_index: int = 0) -> dict[str, Any]:
        return _requirements(_at(list(self._inputs(self._key(signature_index)).values()), input_index, "input"))

    def get_output_buffer_requirements(self, output_index: int, signature_index: int = 0) -> dict[str, Any]:
        return _requirements(_at(list(self._outputs(self._key(signature_index)).values()), output_index, "output"))

    def is_fully_accelerated(self) -> bool:
        """Whether the model runs on an OpenCL device."""
        return self.device is not None

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        return _buffer(_named(self._inputs(signature_key), input_name, "input"))

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        return _buffer(_named(self._outputs(signature_key), output_name, "output"))

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return [_buffer(x) for x in self._inputs(self._key(signature_index)).values()]

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        return [_buffer(x) for x in self._outputs(self._key(signature_index)).values()]

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        """With `strict`, only the axes that the file marks as dynamic may change."""
        signature = self._signatures[self._key(signature_index)]
        with self._open_model.lock:
            index = _at(list(signature.inputs.values()), input_index, "input")
            self._resize(signature.graph, index, dims, strict)

    def _resize(self, graph: int, index: int, dims: Sequence[int], strict: bool) -> None:
        session = self._open_model.session(graph)
        before = session.shapes[index]
        tensor_access.resize(session, index, list(dims), strict)
        if session.shapes[index] != before:
            self._binders.pop(graph, None)
            self._calls.clear()

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        if signature_key not in self._signatures or input_name not in self._signatures[signature_key].inputs:
            raise InputError(f"the model has no signature {signature_key!r} with an input {input_name!r}")
        position = list(self._signatures[signature_key].inputs).index(input_name)
        self.resize_input_tensor(position, dims, self.get_signature_index(signature_key), strict)

    def run_by_name(
        self, signature_key: str, input_map: Mapping[str, TensorBuffer], output_map: Mapping[str, TensorBuffer]
    ) -> None:
        """The first run with some buffers binds them, and plans if they are shared in a new way."""
        key = (signature_key, *input_map, *input_map.values(), None, *output_map, *output_map.values())
        with self._open_model.lock:
            (self._known(key) or self._bind(key, signature_key, input_map, output_map))()

    def run_by_index(
        self, signature_index: int, input_buffers: Sequence[TensorBuffer], output_buffers: Sequence[TensorBuffer]
    ) -> None:
        with self._open_model.lock:
            self.bound(signature_index, input_buffers, output_buffers)()

    def bound(
        self, index: int, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer], mode: Mode = PLAIN
    ) -> Callable[[], None]:
        """For the package's own callers: a signature's run as a function. It holds until other buffers are bound."""
        key = (index, mode, *inputs, None, *outputs)
        with self._open_model.lock:
            if call := self._known(key):
                return call
            signature = self._signatures[name := self._key(index)]
            wanted, given = (len(signature.inputs), len(signature.outputs)), (len(inputs), len(outputs))
            if given != wanted:
                raise StateError(f"the signature has {wanted} inputs and outputs, but {given} buffers were given")
            return self._bind(
                key, name, dict(zip(signature.inputs, inputs)), dict(zip(signature.outputs, outputs)), mode
            )

    def place_on_device(self, buffers: Sequence[TensorBuffer]) -> None:
        """For the package's own callers, before any run: make new buffers device tensors, whatever their sizes."""
        if self._heap:
            move_to(self._heap, buffers)

    @property
    def device(self) -> Device | None:
        return self._open_model.backend.device

    def _known(self, key: Hashable) -> Callable[[], None] | None:
        try:
            return self._calls.get(key)
        except TypeError:  # something that is no buffer, which `_bind` will name
            return None

    def _bind(
        self,
        key: Hashable,
        name: str,
        inputs: Mapping[str, TensorBuffer],
        outputs: Mapping[str, TensorBuffer],
        mode: Mode = PLAIN,
    ) -> Callable[[], None]:
        signature, block = self._signature(name), self._heap and self._heap.block
        given = _paired(signature.inputs, inputs, "inputs"), _paired(signature.outputs, outputs, "outputs")
        for index, buffer in given[0]:  # as in LiteRT, a dynamic input takes its buffer's shape
            axes = self._open_model.session(signature.graph).graph.operands[index].shape_signature or ()
            if -1 in axes and isinstance(buffer, TensorBuffer) and len(buffer.shape) == len(axes):
                self._resize(signature.graph, index, buffer.shape, strict=True)
        try:
            call = self._binder(signature).bind(*given, mode)
        finally:
            if self._heap and self._heap.block is not block:  # it has grown, and earlier calls use the old one
                self._calls.clear()
                for binder in self._binders.values():
                    binder.attached.clear()
        for buffer in (*inputs.values(), *outputs.values()):
            buffer._models.add(self)
        return cached(self._calls, key, lambda: call)

    def _binder(self, signature: Signature) -> Binder:
        if signature.graph not in self._binders:
            session = self._open_model.session(signature.graph)
            is_early = self._variety.admits(signature.graph, (*session.shapes.values(),))  # later ones start generic
            self._binders[signature.graph] = Binder(session, self._heap if is_early else None)
        return self._binders[signature.graph]

    def _key(self, index: int) -> str:
        return _at(list(self._signatures), index, "signature")

    def _signature(self, key: str) -> Signature:
        return _named(self._signatures, key, "signature")

    def _inputs(self, key: str) -> dict[str, Operand]:
        signature = self._signature(key)
        with self._open_model.lock:
            session = self._open_model.session(signature.graph)
            return {name: session.operand(index) for name, index in signature.inputs.items()}

    def _outputs(self, key: str) -> dict[str, Operand]:
        signature = self._signature(key)
        with self._open_model.lock:
            return {name: self._binder(signature).outline.output(index) for name, index in signature.outputs.items()}


def _check_options(hardware_accel: HardwareAccelerator | None, options: Options | None) -> None:
    if hardware_accel is not None and options is not None:
        raise InputError("give either options or hardware_accel, not both")


def _at(items: Sequence[Any], position: int, what: str) -> Any:
    if position not in range(len(items)):
        raise StateError(f"there is no {what} {position!r}, but {len(items)} in all")
    return items[position]


def _named(items: Mapping[str, Any], name: str, what: str) -> Any:
    if name not in items:
        raise StateError(f"there is no {what} {name!r}, but {list(items)}")
    return items[name]


def _paired(indices: Mapping[str, int], buffers: Mapping[str, TensorBuffer], what: str) -> Buffers:
    if missing := [name for name in indices if name not in buffers]:
        raise StateError(f"no buffer was given for the {what} {missing}")
    return [(index, buffers[name]) for name, index in indices.items()]


def _buffer(x: Operand) -> TensorBuffer:
    return TensorBuffer(x.shape, x.dtype)


def _details(operands: Mapping[str, Operand], indices: Mapping[str, int]) -> dict[str, Any]:
    return {
        name: {"name": x.name, "index": indices[name], "dtype": type_name(x.dtype), "shape": list(x.shape)}
        for name, x in operands.items()
    }


def _requirements(x: Operand) -> dict[str, Any]:
    return {"buffer_size": x.size * x.dtype.itemsize, "supported_types": [_HOST_MEMORY]}
