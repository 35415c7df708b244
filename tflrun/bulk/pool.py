"""Decoding in processes, which hand their arrays over in shared memory. Threads would queue for Python's lock."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from itertools import accumulate, islice, tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tflrun.bulk.folder import Identity, StoppedError, read
from tflrun.tasks.feeding import Feeder, Sample

if TYPE_CHECKING:
    from tflrun.predictor import Predictor

_MOST_WORKERS = 32  # more would wait for the one process that feeds the device
_AHEAD = 4  # chunks for each worker
_CHUNK, _CHUNK_BYTES = 8, 4 << 20
_Decoded = tuple[Sample | str, Identity]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def results(
    predictor: "Predictor", folder: Path, names: Iterable[str], count: int, workers: int | None = None
) -> Generator[tuple[str, dict[str, Any]]]:
    """Each of `count` names with its result, in order."""
    ahead, behind = tee(names)
    with decoding(predictor.feeder, folder, ahead, count, workers, predictor.largest_batch) as decoded:
        yield from zip(behind, identified_results(predictor, decoded))


def identified_results(predictor: "Predictor", decoded: Iterable[_Decoded]) -> Iterator[dict[str, Any]]:
    """For each decoded file its result, followed by its identity."""
    identities = deque[Identity]()

    def samples() -> Iterator[Sample | str]:
        for sample, identity in decoded:
            identities.append(identity)
            yield sample

    return (result | identities.popleft() for result in predictor.results(samples()))


@contextmanager
def decoding(
    feeder: Feeder, folder: Path, names: Iterator[str], count: int, workers: int | None = None, held: int = 1
) -> Iterator[Iterator[_Decoded]]:
    """The workers start at once, so that they get going while the caller opens its device.

    The arrays are views of shared memory: only those of the last `held` samples stay valid.
    """
    size = max(sum(tensor.nbytes for tensor in feeder.inputs), 1)
    chunk = min(_CHUNK, _CHUNK_BYTES // size or 1)
    workers = workers or min(cores(), _MOST_WORKERS, count // (_AHEAD * chunk))
    if workers <= 1:
        yield (read(feeder, folder, name) for name in names)
        return
    context, spare = multiprocessing.get_context("spawn"), math.ceil(held / chunk)
    slots, lent = _AHEAD * workers + spare, deque[int]()
    shared = context.RawArray("B", slots * chunk * size)
    ring = _Ring(feeder, shared, chunk, size)
    pool = ProcessPoolExecutor(workers, context, _start, (ring,))
    queue: deque[tuple[int, list[str], Future[list[Any]]]] = deque()

    def submit(slot: int) -> None:
        if part := list(islice(names, chunk)):
            with _interrupts_blocked():
                queue.append((slot, part, pool.submit(_decode, slot, folder, part)))

    def samples() -> Iterator[_Decoded]:
        while queue:
            slot, _, future = queue[0]
            yield from ring.take(slot, future.result())
            lent.append(queue.popleft()[0])
            if len(lent) > spare:
                submit(lent.popleft())

    try:
        for slot in range(slots):
            submit(slot)
        yield samples()
    except BrokenExecutor:
        where = f" at or soon after {folder / queue[0][1][0]}" if queue else ""
        raise StoppedError(f"a decoding process was killed{where}: give fewer --workers if memory is short") from None
    finally:
        pool.shutdown(cancel_futures=True)


class _Ring:
    """A slot has a row of bytes for each sample of a chunk. An array that does not fit its row travels by pickle."""

    def __init__(self, feeder: Feeder, shared: Any, chunk: int, size: int) -> None:
        self._feeder, self._shared, self._chunk, self._size = feeder, shared, chunk, size
        self._starts = list(accumulate((tensor.nbytes for tensor in feeder.inputs), initial=0))

    def _view(self, slot: int, row: int, position: int) -> np.ndarray:
        tensor, offset = self._feeder.inputs[position], (slot * self._chunk + row) * self._size + self._starts[position]
        return np.ndarray(tensor.shape, tensor.dtype, self._shared, offset)

    def put(self, slot: int, folder: Path, names: Sequence[str]) -> list[tuple[_Decoded, list[int]]]:
        packed = []
        for row, name in enumerate(names):
            sample, identity = read(self._feeder, folder, name)
            arrays = sample.arrays if isinstance(sample, Sample) else {}
            moved = [position for position, x in arrays.items() if x.shape == self._feeder.inputs[position].shape]
            for position in moved:
                self._view(slot, row, position)[...] = arrays.pop(position)
            packed.append(((sample, identity), moved))
        return packed

    def take(self, slot: int, packed: Sequence[tuple[Any, list[int]]]) -> list[_Decoded]:
        for row, ((sample, _), moved) in enumerate(packed):
            for position in moved:
                sample.arrays[position] = self._view(slot, row, position)
        return [decoded for decoded, _ in packed]


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """A worker that starts meanwhile stays deaf to Ctrl-C, which is for its parent to handle."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


_ring: _Ring


def _start(ring: _Ring) -> None:
    global _ring
    _ring, parent = ring, multiprocessing.parent_process()

    def end_with_parent() -> None:
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    warnings.filterwarnings("ignore", module="PIL")


def _decode(slot: int, folder: Path, names: Sequence[str]) -> list[Any]:
    return _ring.put(slot, folder, names)
