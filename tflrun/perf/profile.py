"""Measuring a plan on its device, and the least time that its work could take."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from tflrun.opencl import device as driver
from tflrun.opencl.executor import Executor

_ROUNDS = 21


@dataclass(frozen=True)
class Span:
    """When a step had its inputs and when it was done, in microseconds from the start of the run."""

    start: float
    end: float


def device_microseconds(executor: Executor) -> float:
    """The median time from the start of the first kernel to the end of the last."""
    with driver.driver_errors("timing the model"):
        launches = executor.launches(executor.device.queue(profiling=True), executor.plan.one_launch)
        times = []
        for _ in range(_ROUNDS if launches.calls else 0):
            events = [launch() for launch in launches.calls]
            events[-1].wait()
            times.append(driver.microseconds(events[0], events[-1]))
    return median(times or [0.0])


def spans(executor: Executor) -> list[Span]:
    """The median span of each step: inside the one launch if the device has a clock for that, else launched alone."""
    plan = executor.plan
    with driver.driver_errors("profiling the model"):
        rounds = _traced(executor) if plan.one_launch and plan.target.caps.ptx else _launched(executor)
    return [Span(start, end) for start, end in np.median(rounds, axis=0).tolist()] if plan.launches else []


def _launched(executor: Executor) -> list[np.ndarray]:
    launches, rounds = executor.launches(executor.device.queue(profiling=True), one_launch=False), []
    for _ in range(_ROUNDS if launches.calls else 0):
        events = [launch() for launch in launches.calls]
        events[-1].wait()
        ends = np.cumsum([0.0, *(driver.microseconds(event, event) for event in events)])
        rounds.append(np.stack([ends[:-1], ends[1:]], axis=1))
    return rounds


def _traced(executor: Executor) -> list[np.ndarray]:
    """Each tile leaves three readings of the device's clock: when it was drawn, had its inputs, and was done."""
    plan, rounds = executor.plan, []
    tiles = [launch.tiles * plan.target.batch for launch in plan.launches]
    stamps = [np.zeros((sum(tiles[part.start : part.stop]), 3), np.int64) for part in plan.parts]
    traces, firsts = [executor.device.upload(part) for part in stamps], np.cumsum([0, *tiles[:-1]])
    launches = executor.launches(executor.queue, one_launch=True, traces=traces)
    for _ in range(_ROUNDS):
        for launch in launches.calls:
            launch()
        for part, trace in zip(stamps, traces):
            driver.copy(executor.queue, part, trace)
        _, ready, done = ((np.concatenate(stamps) - stamps[0].min()) / 1000).T
        rounds.append(np.stack([np.minimum.reduceat(ready, firsts), np.maximum.reduceat(done, firsts)], axis=1))
    return rounds
