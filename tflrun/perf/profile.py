"""Timing a plan and each of its steps on the device."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from tflrun.opencl import driver
from tflrun.opencl.executor import DeviceExecutor

_ROUNDS = 21


@dataclass(frozen=True)
class Span:
    """When a step had its inputs and when it was done, in microseconds from the start of the run."""

    start: float
    end: float


def device_microseconds(executor: DeviceExecutor) -> float:
    """The median time from the start of the first kernel to the end of the last."""
    with driver.driver_errors("timing the model"):
        plan = executor.plan
        kernels = executor.dispatch(executor.device.queue(profiling=True), plan.persistent, plan.zero_copy)
        times = []
        for _ in range(_ROUNDS if kernels.kernels else 0):
            events = kernels.enqueue()
            events[-1].wait()
            times.append(driver.microseconds(events[0], events[-1]))
    return median(times or [0.0])


def spans(executor: DeviceExecutor) -> list[Span]:
    """The median span of each step: inside the persistent kernel if the device has a clock, else launched alone."""
    plan = executor.plan
    with driver.driver_errors("profiling the model"):
        rounds = _traced(executor) if plan.persistent and plan.target.caps.ptx else _launched(executor)
    return [Span(start, end) for start, end in np.median(rounds, axis=0).tolist()] if plan.specs else []


def _launched(executor: DeviceExecutor) -> list[np.ndarray]:
    kernels, rounds = executor.dispatch(executor.device.queue(profiling=True), False, executor.plan.zero_copy), []
    for _ in range(_ROUNDS if kernels.kernels else 0):
        events = kernels.enqueue()
        events[-1].wait()
        ends = np.cumsum([0.0, *(driver.microseconds(event, event) for event in events)])
        rounds.append(np.stack([ends[:-1], ends[1:]], axis=1))
    return rounds


def _traced(executor: DeviceExecutor) -> list[np.ndarray]:
    """Each tile leaves three readings of the device's clock: when it was drawn, had its inputs, and was done."""
    plan, rounds = executor.plan, []
    tiles = [spec.tiles * plan.target.batch for spec in plan.specs]
    stamps = [np.zeros((sum(tiles[steps.start : steps.stop]), 3), np.int64) for steps in plan.programs]
    traces, firsts = [executor.device.upload(readings) for readings in stamps], np.cumsum([0, *tiles[:-1]])
    kernels = executor.dispatch(executor.queue, True, plan.zero_copy, traces)
    for _ in range(_ROUNDS):
        kernels.enqueue()
        for readings, trace in zip(stamps, traces):
            driver.copy(executor.queue, readings, trace)
        _, ready, done = ((np.concatenate(stamps) - stamps[0].min()) / 1000).T
        rounds.append(np.stack([np.minimum.reduceat(ready, firsts), np.maximum.reduceat(done, firsts)], axis=1))
    return rounds
