"""Binding tensor buffers to a graph, which gives a call that can be repeated at little cost."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np

from tflrun.compiled_model.outline import Outline
from tflrun.compiled_model.tensor_buffer import TensorBuffer, move_to
from tflrun.core.ir import Operand
from tflrun.errors import StateError, UnsupportedError
from tflrun.opencl import driver
from tflrun.opencl.executor import DeviceExecutor
from tflrun.opencl.heap import Heap
from tflrun.opencl.tensor import Tensor
from tflrun.runtime.session import Session

Buffers = list[tuple[int, TensorBuffer]]  # each with its tensor's index
Bound = Mapping[int, tuple[Operand, TensorBuffer]]  # by their indices in the specialised graph
Sides = tuple[tuple[int, ...], tuple[int, ...]]  # those of the inputs and of the outputs
_HOST_BYTES = 1 << 20  # larger buffers live on the device
_SCALAR_BYTES = 4096  # smaller ones cost nothing to carry across the bus, even if they are state
_CACHED = 16
_T = TypeVar("_T")


def cached(cache: dict[Hashable, _T], key: Hashable, make: Callable[[], _T]) -> _T:
    """From a cache that keeps the entries that were made last."""
    if key not in cache:
        cache[key] = make()
        if len(cache) > _CACHED:
            del cache[next(iter(cache))]
    return cache[key]


class Mode(NamedTuple):
    """How the package's own callers may have a graph run on a device."""

    batch: int = 1  # the buffers on the host hold that many samples, and the samples share those on the device
    twin: bool = False  # a second call with host I/O of its own, so that one can be enqueued behind the other


PLAIN = Mode()


@dataclass
class DirectCall:
    """One plan that works in the heap's buffers. The others are copied to and from its host I/O, or to stand-ins."""

    executor: DeviceExecutor
    before: list[tuple[np.ndarray, TensorBuffer]]
    after: list[tuple[np.ndarray, TensorBuffer]]
    fetched: list[tuple[TensorBuffer, TensorBuffer]]  # a stand-in in the heap, and the input that it stands for
    returned: list[tuple[TensorBuffer, TensorBuffer]]

    def __call__(self) -> None:
        self._copy_in()
        self.executor.run(self.executor.inputs)
        self._copy_out()

    @property
    def can_start(self) -> bool:
        return self.executor.plan.zero_copy and not self.fetched and not self.returned

    def start(self) -> Callable[[], None]:
        """Enqueue the run. Gives a function that waits for it and fills the outputs."""
        driver.refuse_after_fork()
        self._copy_in()
        started = self.executor.start()

        def wait() -> None:
            self.executor.wait(started)
            self._copy_out()

        return wait

    def drain(self) -> None:
        """Wait for whatever it and its twin have started."""
        driver.refuse_after_fork()
        with driver.driver_errors("running the model"):
            self.executor.queue.finish()

    def _copy_in(self) -> None:
        for own, buffer in self.before:
            own[:] = buffer.read(own.size, own.dtype) if buffer._host is None else buffer._host[: own.size]
        for stand_in, buffer in self.fetched:
            stand_in._assign(buffer._tensor(buffer.shape, buffer.dtype))

    def _copy_out(self) -> None:
        for own, buffer in self.after:
            if buffer._host is None:
                buffer.write(own)
            else:
                buffer._host[: own.size] = own
        for stand_in, buffer in self.returned:
            buffer._assign(stand_in._tensor(buffer.shape, buffer.dtype))


@dataclass
class SessionCall:
    """Any graph, with a copy for each buffer: on NumPy, with variables, or with decisions that the host makes."""

    session: Session
    inputs: Buffers
    outputs: Buffers

    def __call__(self) -> None:
        session = self.session
        session.allocate()
        for index, buffer in self.inputs:
            own = session.inputs[index]
            given = buffer._tensor(own.shape[1:], own.dtype)
            foreign = given.block and own.block and given.block.device.context != own.block.device.context
            own.assign(Tensor.of(given.read()) if foreign else given)
        session.invoke()
        for index, buffer in self.outputs:
            buffer._assign(session.outputs[index])


class Binder:
    """For one graph with its inputs' present shapes. Each way in which buffers are shared gets a plan of its own.

    Without a `heap`, calls go through the session.
    """

    def __init__(self, session: Session, heap: Heap | None) -> None:
        self._session, self._heap = session, heap
        self._executors: dict[Hashable, DeviceExecutor] = {}
        self.attached: dict[Hashable, DeviceExecutor] = {}

    @cached_property
    def outline(self) -> Outline:
        return Outline(self._session)

    def bind(self, inputs: Buffers, outputs: Buffers, mode: Mode) -> Callable[[], None]:
        session, outline = self._session, self.outline
        for index, buffer in inputs:
            _check(buffer, session.operand(index))
        for index, buffer in outputs:
            _check(buffer, outline.output(index), outline.is_static)
        if len({buffer for _, buffer in outputs}) < len(outputs):
            raise StateError("one TensorBuffer cannot take two outputs")
        given, results = dict(inputs), outline.results
        changed = [(i, x) for i, x in outputs if i in results and given.get(results[i].index) is not x]
        computed = {results[i].index: (outline.output(i), x) for i, x in changed if results[i].needs is not None}
        if self._heap is None or not outline.is_stateless or not computed or len(computed) < len(changed):
            if mode != PLAIN:
                raise UnsupportedError("only a graph that is one plan on a device can run in this mode")
            return SessionCall(session, inputs, outputs)
        read = {i: (session.operand(i), given[i]) for i in outline.needed_inputs([i for i, _ in changed])}
        return self._direct(read, computed, self._heap, mode)

    def _executor(self, sides: Sides, external: Mapping[int, int], mode: Mode) -> DeviceExecutor:
        def make() -> DeviceExecutor:
            if mode.twin:
                return self._executor(sides, external, Mode(mode.batch)).twin()
            backend = self._session.backend.with_batch(mode.batch) if mode.batch > 1 else self._session.backend
            key = self.outline.key and f"{self.outline.key} {sides}"
            return backend.external_executor(partial(self.outline.graph, *sides), key, external)

        return cached(self._executors, (mode, sides, *external.items()), make)

    def _direct(self, inputs: Bound, outputs: Bound, heap: Heap, mode: Mode) -> DirectCall:
        buffers, sides = {i: buffer for i, (_, buffer) in {**inputs, **outputs}.items()}, ((*inputs,), (*outputs,))
        executor = self._executor(sides, external := _external(inputs, outputs, heap), mode)
        used = dict.fromkeys(buffers[index] for index in external)
        homes = {x: TensorBuffer(x.shape, x.dtype) if _elsewhere(x, heap) else x for x in used}
        move_to(heap, [home for home in homes.values() if home._allocation is None])
        offsets = {i: place.offset for i in external if (place := homes[buffers[i]]._allocation)}
        where = executor, heap.block, *offsets.values()
        executor = cached(self.attached, where, lambda: executor.attached(heap.block.buffer, offsets))

        def host_io(tensors: Mapping[int, Tensor]) -> list[tuple[np.ndarray, TensorBuffer]]:
            return [(x.read().reshape(-1).view(np.uint8), buffers[index]) for index, x in tensors.items()]

        def stand_ins(indices: tuple[int, ...]) -> list[tuple[TensorBuffer, TensorBuffer]]:
            return [(homes[x], x) for i in indices if i in external and homes[x := buffers[i]] is not x]

        copies = host_io(executor.inputs), host_io(executor.outputs), stand_ins(sides[0]), stand_ins(sides[1])
        return DirectCall(executor, *copies)


def _elsewhere(buffer: TensorBuffer, heap: Heap) -> bool:
    """Whether it has a home that it cannot leave."""
    return buffer._borrowed or (buffer._allocation is not None and buffer._allocation.heap is not heap)


def _external(inputs: Bound, outputs: Bound, heap: Heap) -> dict[int, int]:
    """`Lowered.external`: the tensors that are in the heap already, large ones, and those that may be state."""
    given, returned = ({(x.shape, x.dtype) for x, _ in side.values()} for side in (inputs, outputs))
    recurring = given & returned
    first: dict[TensorBuffer, int] = {}
    return {
        index: first.setdefault(buffer, index)
        for index, (x, buffer) in {**inputs, **outputs}.items()
        if (
            (buffer._allocation and buffer._allocation.heap is heap)
            or buffer.nbytes > (_SCALAR_BYTES if (x.shape, x.dtype) in recurring else _HOST_BYTES)
        )
        and not _oversized(buffer, x)
    }


def _oversized(buffer: TensorBuffer, x: Operand) -> bool:
    """Such a buffer is copied, since tensors that share a storage must all be of its size."""
    return buffer.nbytes > x.size * x.dtype.itemsize


def _check(buffer: TensorBuffer, x: Operand, sized: bool = True) -> None:
    if not isinstance(buffer, TensorBuffer):
        raise StateError(f"'{x.name}' needs a TensorBuffer, not {type(buffer).__name__}")
    buffer._check(0)
    if buffer.dtype != x.dtype or (sized and buffer.nbytes < x.size * x.dtype.itemsize):
        raise StateError(f"'{x.name}' is {x.describe()}, but its buffer is {buffer.dtype}{list(buffer.shape)}")
