"""Timing tflrun and LiteRT in workers, which yield after building, after a first run, and then for each case."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from tflrun import Interpreter
from tflrun.perf.timing import caller, median_latency
from tflrun.verify import litert_process
from tflrun.verify.random_inputs import random_inputs
from tools.large.worker import Reply

SECONDS = 0.25  # for the runs of one timing, within these counts
RUNS = (5, 200)


class Case(NamedTuple):
    path: Path
    runner: str  # "tflrun", "litert" or "pytorch"
    mode: str  # a precision, or one of LiteRT's modes
    batch: int = 1


def microseconds(call: Callable[[], Any]) -> float:
    """The median of as many runs as fit the time, after a warm-up that lets an idle GPU raise its clock."""
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < SECONDS / 4:
        call()
        count += 1
    return median_latency(lambda _: call(), [()], int(np.clip(SECONDS * count / spent, *RUNS)))


def sample(path: Path) -> list[np.ndarray]:
    """The arrays of NAME.npz, in the order of the inputs of NAME.tflite, or else seeded random ones."""
    if not path.with_suffix(".npz").exists():
        return random_inputs(Interpreter(path, device="numpy"))
    with np.load(path.with_suffix(".npz")) as arrays:
        return list(arrays.values())


def time_tflrun(case: Case, device: str, host_to_host: bool) -> Iterator[Reply]:
    interpreter = Interpreter(case.path, device=device, precision=case.mode, batch_size=case.batch)
    interpreter.allocate_tensors()
    details, call = interpreter.get_input_details(), caller(interpreter)
    feed = [np.stack([x] * case.batch).reshape(d["shape"]) for x, d in zip(sample(case.path), details, strict=True)]
    queue = cl.CommandQueue(interpreter.context)
    on_device = [cla.to_device(queue, x) for x in feed]
    yield {}
    call(feed)
    outputs = call(on_device)
    yield {}
    figures = {"device_us": microseconds(interpreter.invoke), "outputs": outputs}
    yield figures | ({"host_us": microseconds(lambda: call(feed))} if host_to_host else {})


def time_litert(case: Case) -> Iterator[Reply]:
    feed = sample(case.path)
    call = litert_process.peer_caller(str(case.path), feed, case.mode)
    yield {}
    outputs = call(feed)
    yield {}
    yield {"host_us": microseconds(lambda: call(feed)), "outputs": outputs}
