"""The model's stage of the pipeline: samples run in batches where the model allows that, and else one by one."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from tflrun.compiler.passes.support import check_support
from tflrun.core.ir import Operator, Shape
from tflrun.errors import DeviceError, Error, OperatorError
from tflrun.metadata.tensor_spec import TensorSpec
from tflrun.model import Model, load
from tflrun.opencl.device import Device
from tflrun.tasks.decoders.base import Answer
from tflrun.tasks.media.pictures import Viewport

_BATCH = 64
_BATCH_BYTES = 256 << 20  # of the largest tensor, over a batch
_LASTING = ("VAR_HANDLE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")  # state that outlives a reset

Arrays = Sequence[np.ndarray]  # one for each of a model's inputs, or of its outputs


class Outcome(NamedTuple):
    """A sample's way through the model. After a failure the answer has only `error`, and there are no arrays."""

    answer: Answer
    arrays: Arrays = ()
    viewport: Viewport | None = None


def _is_serial(op: Operator) -> bool:
    """Whether one sample could affect the next, or two could go different ways."""
    branches = bool(op.graphs) and op.name != "STABLEHLO_COMPOSITE"
    return branches or op.name in _LASTING or any(operand.is_variable for operand in op.inputs)


def _output_shapes(model: Model) -> list[Shape]:
    """A file may leave them out, as detectors do. Allocating also refuses a model that could run on no input."""
    check_support(model.graph)
    if model.graph.index:
        return [tensor.shape for tensor in model.outputs]
    try:
        model.interpreter.allocate_tensors()
    except OperatorError:
        if not any(-1 in tensor.shape_signature for tensor in model.inputs):
            raise
    shapes = {detail["index"]: tuple(detail["shape"]) for detail in model.interpreter.get_output_details()}
    return [shapes[tensor.index] for tensor in model.outputs]


@dataclass(frozen=True)
class Traits:
    """What is known of a model before a device is opened."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    model: Model  # on the host; it may be closed
    serial: bool
    lasting: bool  # whether it has state that outlives a reset
    largest_tensor: int  # in bytes

    @classmethod
    def of(cls, model: Model) -> Self:
        operators = [op for graph in model._stored.graphs for op in graph.operators]
        sizes = (x.size * x.dtype.itemsize for x in model.graph.operands.values() if not x.is_constant)
        serial, lasting = any(map(_is_serial, operators)), any(op.name in _LASTING for op in operators)
        return cls(model.inputs, model.outputs, model, serial, lasting, max([1, *sizes]))

    @cached_property
    def shapes(self) -> Sequence[Shape]:
        """Of the outputs. Inferring them takes as long as reading the model."""
        stored: Any = self.model._stored
        with load(stored, self.model.signature, device="numpy") as host:
            return _output_shapes(host)

    def largest_batch(self, wanted: int | None) -> int:
        return 1 if self.serial else wanted or min(_BATCH, _BATCH_BYTES // self.largest_tensor or 1)


class Runner:
    """Runs up to `batch_size` samples at once, each from fresh state. `load` opens the model, with a batch size."""

    def __init__(self, load: Callable[..., Model], traits: Traits, batch_size: int) -> None:
        self._load, self._traits, self.batch_size = load, traits, batch_size
        self._lock = threading.Lock()  # around the use of `_stacks`

    @cached_property
    def _single(self) -> Model:
        return self._load()

    @cached_property
    def _batched(self) -> Model:
        return self._load(batch_size=self.batch_size)

    @cached_property
    def _stacks(self) -> list[np.ndarray]:
        return [np.empty((self.batch_size, *tensor.shape), tensor.dtype) for tensor in self._traits.inputs]

    @property
    def device(self) -> Device | None:
        return (self._single if self.batch_size == 1 else self._batched).session.device

    def continuous(self) -> "Runner":
        """One for the windows or frames of one recording, through which a streaming model's resource variables last."""
        return Runner(self._load, replace(self._traits, lasting=False), 1) if self._traits.lasting else self

    def run(self, feeds: Sequence[Arrays]) -> Sequence[Arrays | Error]:
        """A batch that fails is run again one by one, to put the blame on the right samples."""
        shapes = {tuple(array.shape for array in feed) for feed in feeds}
        if self.batch_size == 1 or shapes != {tuple(tensor.shape for tensor in self._traits.inputs)}:
            return [self._alone(feed) for feed in feeds]
        try:
            return self._together(feeds)
        except DeviceError:
            raise
        except Error:
            results = [self._alone(feed) for feed in feeds]
            if not any(isinstance(result, Error) for result in results):
                self.batch_size = 1  # the model's shapes depend on its data
            return results

    def run_stack(self, feed: Arrays, position: int, stack: Any, count: int) -> Sequence[Arrays | Error]:
        """`count` samples that differ in one input. `stack` is a device array with that input for a whole batch."""
        if len(stack) == self.batch_size:
            with suppress(OperatorError):
                stacks = [
                    stack if i == position else np.broadcast_to(x, (len(stack), *x.shape)) for i, x in enumerate(feed)
                ]
                if self.batch_size > 1:
                    return self._stacked(stacks, count)
                return [self._alone([x.reshape(x.shape[1:]) for x in stacks])]
        return self.run([[*feed[:position], row, *feed[position + 1 :]] for row in stack.get()[:count]])

    def _alone(self, feed: Arrays) -> Arrays | Error:
        try:
            if self._traits.lasting:
                with self._load() as fresh:
                    return fresh.run(feed)
            if self._traits.serial:
                self._single.reset()
            return self._single.run(feed)
        except DeviceError:
            raise
        except Error as error:
            return error

    def _together(self, feeds: Sequence[Arrays]) -> list[Arrays]:
        """Rows that a short batch leaves over repeat its last sample."""
        with self._lock:
            for position, stack in enumerate(self._stacks):
                for row, feed in enumerate(feeds):
                    stack[row] = feed[position]
                stack[len(feeds) :] = feeds[-1][position]
            return self._stacked(self._stacks, len(feeds))

    def _stacked(self, stacks: Sequence[Any], count: int) -> list[Arrays]:
        model = self._batched
        outputs = model.run([stack.reshape(tensor.shape) for stack, tensor in zip(stacks, model.inputs)])
        outputs = [x.reshape(model.session.outputs[spec.index].shape) for x, spec in zip(outputs, model.outputs)]
        return [[x[i, ...] for x in outputs] for i in range(count)]
