"""`load`: a model as a function from arrays to arrays, with its labels and metadata."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tflrun.core.ir import STRING, Graph, ModelFile, Signature
from tflrun.errors import InputError, Invalid
from tflrun.interpreter import Interpreter
from tflrun.metadata import archive, labels, reader, ultralytics
from tflrun.metadata.tensor_spec import TensorSpec, find

_log = logging.getLogger("tflrun")


def load(model: str | os.PathLike[str] | bytes, signature: str | None = None, **keywords: Any) -> "Model":
    """Open a .tflite file, or its bytes. The other keywords are `Interpreter`'s."""
    if isinstance(model, bytes | bytearray | memoryview | ModelFile):
        return Model(Interpreter(model_content=model, **keywords), signature)
    return Model(Interpreter(model, **keywords), signature)


def distinct(names: Sequence[str], blank: str) -> list[str]:
    """The names, with its position added to any that is empty or repeated."""
    counts = Counter(names)
    return [name if name and counts[name] == 1 else f"{name or blank}_{i}" for i, name in enumerate(names)]


class Model:
    """Call it with its inputs, in order or by name. It returns its one output, or a dictionary of several."""

    def __init__(self, interpreter: Interpreter, signature: str | None = None) -> None:
        self.interpreter, self.signature = interpreter, signature
        stored = self._stored = interpreter.open_model.model
        self.signatures = list(stored.signatures)
        if signature is not None and signature not in stored.signatures:
            raise InputError(f"the model has no signature {signature!r}; it has {self.signatures or 'none'}")
        if signature is None:
            self._runner, self.graph = None, stored.graphs[0]
            own = next((entry for entry in stored.signatures.values() if entry.graph == 0), None)
            inputs = _named(interpreter.get_input_details(), own.inputs if own else {}, "input")
            outputs = _named(interpreter.get_output_details(), own.outputs if own else {}, "output")
        else:
            self._runner = interpreter.get_signature_runner(signature)
            self.graph = stored.graphs[stored.signatures[signature].graph]
            inputs, outputs = self._runner.get_input_details(), self._runner.get_output_details()
        self.session = interpreter.open_model.session(self.graph.index)
        self._batch_size = self.session.backend.options.batch
        self.inputs = self._specs(inputs, self.graph.inputs, self.metadata.get("inputs", []))
        self.outputs = self._specs(outputs, self.graph.outputs, self.metadata.get("outputs", []))

    def _with_graph(self, graph: Graph) -> "Model":
        """This model with an extension of its graph in that graph's place. It shares the weights on the device."""
        sides = ({str(i): index for i, index in enumerate(side)} for side in (graph.inputs, graph.outputs))
        signatures = {} if self.signature is None else {self.signature: Signature(graph.index, *sides)}
        graphs = tuple(graph if own is self.graph else own for own in self._stored.graphs)
        stored = replace(self._stored, graphs=graphs, signatures=signatures)
        return Model(self.interpreter._with_graphs(stored), self.signature)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The model's TFLITE_METADATA as plain data; empty if it has none."""
        content = self._stored.metadata.get("TFLITE_METADATA")
        try:
            return reader.parse(bytes(content), self.graph.index) if content else {}
        except Invalid as error:
            _log.warning("tflrun: the model's metadata is damaged and goes unused: %s", error)
            return {}

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The files that are packed with the model."""
        try:
            return archive.packed_files(self._stored.content)
        except Invalid as error:
            _log.warning("tflrun: the model's archive is damaged and goes unused: %r", str(error))
            return {}

    @cached_property
    def _export(self) -> ultralytics.Export | None:
        try:
            return ultralytics.parse(self.files)
        except Invalid as error:
            _log.warning("tflrun: Ultralytics' metadata in the model is damaged and goes unused: %s", error)
            return None

    @property
    def labels(self) -> list[str] | None:
        """The class names of the first output that has some."""
        return next(filter(None, map(self.labels_of, self.outputs)), None)

    def labels_of(self, output: TensorSpec) -> list[str] | None:
        """From the file that the metadata names for it, else from Ultralytics' metadata or the only text file."""
        names = [file["name"] for file in output.metadata.get("files", []) if file["kind"].endswith("labels")]
        if not names and (export := self._export):
            return export.names
        if not any(spec.metadata.get("files") for spec in self.inputs + self.outputs):
            others = {file["name"] for file in self.metadata.get("files", []) if not file["kind"].endswith("labels")}
            texts = [name for name in self.files if name.lower().endswith(".txt") and name not in others]
            names = texts if len(texts) == 1 else []
        if not names or names[0] not in self.files:
            return None
        try:
            return labels.parse(self.files[names[0]], f"the model's {names[0]!r}") or None
        except InputError as error:
            _log.warning("tflrun: %s", error)
            return None

    def __call__(self, /, *ordered: Any, **named: Any) -> Any:
        if len(ordered) > len(self.inputs):
            raise InputError(f"the model takes {len(self.inputs)} inputs, but {len(ordered)} were given")
        values = dict(enumerate(ordered))
        for name, value in named.items():
            if (position := find(self.inputs, name)) in values:
                raise InputError(f"the input {name!r} was given twice")
            values[position] = value
        if missing := [spec.name for position, spec in enumerate(self.inputs) if position not in values]:
            raise InputError(f"no value was given for the inputs {missing}")
        specs = self.inputs
        if self._batch_size > 1:  # a batch may be short
            specs = [replace(spec, shape_signature=(-1, *spec.shape_signature[1:])) for spec in specs]
        results = self.run([_viewed(values[position], spec) for position, spec in enumerate(specs)])
        return results[0] if len(results) == 1 else {spec.name: x for spec, x in zip(self.outputs, results)}

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From an array of the right type for each of `inputs` to one for each of `outputs`."""
        lengths = {x.shape[0] if x.ndim else 0 for x in arrays} if self._batch_size > 1 else set()
        if lengths <= {self._batch_size}:
            return self._invoke(arrays)
        count = min(lengths)
        if len(lengths) > 1 or not 0 < count < self._batch_size:
            shapes = ", ".join(str(list(x.shape)) for x in arrays)
            raise InputError(f"a batch takes 1 to {self._batch_size} samples, equally many of each input, not {shapes}")
        rows = np.minimum(np.arange(self._batch_size), count - 1)  # zeros could be invalid, as divisors for example
        return [x[:count] for x in self._invoke([x[rows] for x in arrays])]

    def _invoke(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        interpreter = self.interpreter
        with interpreter.open_model.lock:
            if self._runner is not None:
                results = self._runner(**{spec.name: array for spec, array in zip(self.inputs, arrays)})
                return [results[spec.name] for spec in self.outputs]
            self.resize(arrays)
            interpreter.allocate_tensors()
            for spec, array in zip(self.inputs, arrays):
                interpreter.set_tensor(spec.index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(spec.index) for spec in self.outputs]

    def resize(self, arrays: Sequence[np.ndarray]) -> None:
        """Fit the main graph's inputs to the arrays. With `batch_size`, that takes the shape of one sample."""
        for spec, array in zip(self.inputs, arrays):
            shape = self.session.backend.inner(array.shape, self.graph.operands[spec.index].shape)
            if shape != self.session.shapes[spec.index]:
                self.interpreter.resize_tensor_input(spec.index, shape)

    def reset(self) -> None:
        """Start the states of recurrent layers anew."""
        self.interpreter.reset_all_variables()

    def close(self) -> None:
        """Free the device's memory now."""
        self.interpreter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _specs(details: Mapping[str, Any], order: Sequence[int], described: Sequence[Any]) -> list[TensorSpec]:
        facts = dict(zip(order, described)) if len(order) == len(described) else {}
        return [
            TensorSpec(
                name,
                detail["name"],
                detail["index"],
                STRING if detail["dtype"] is np.bytes_ else np.dtype(detail["dtype"]),
                tuple(detail["shape"].tolist()),
                tuple(detail["shape_signature"].tolist()),
                detail["quantization"][0],
                detail["quantization"][1],
                facts.get(detail["index"], {}),
            )
            for name, detail in details.items()
        ]


def _named(details: Sequence[Any], signature: Mapping[str, int], blank: str) -> dict[str, Any]:
    names = {index: name for name, index in signature.items()}
    return dict(zip(distinct([names.get(detail["index"], detail["name"]) for detail in details], blank), details))


def _viewed(value: Any, spec: TensorSpec) -> np.ndarray:
    what = f"the value for '{spec.name}'"
    try:
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"NumPy cannot view {what}: {error}") from None
    if isinstance(value, int | list | tuple) and array.dtype.kind == "i" and spec.dtype.kind == "f":
        array = array.astype(spec.dtype)
    return spec.fitted(array, what, many=True)
