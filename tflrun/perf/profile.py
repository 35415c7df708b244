"""Timing a plan and each of its steps on the device."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from tflrun.compiler.launches import Launch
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
        kernels = executor.dispatch(executor.device.queue(profiling=True), plan.launches, plan.zero_copy)
        times = []
        for _ in range(_ROUNDS if kernels.kernels else 0):
            events = kernels.enqueue()
            events[-1].wait()
            times.append(driver.microseconds(events[0], events[-1]))
    return median(times or [0.0])


def spans(executor: DeviceExecutor) -> list[Span]:
    """The median span of each step: inside a persistent kernel if the device has a clock for that, else launched alone.

    A traced tile leaves three readings of that clock: when it was drawn, had its inputs, and was done.
    """
    plan, rounds = executor.plan, []
    alone = [Launch(range(i, i + 1), False) for i in range(len(plan.specs))]
    launches = plan.launches if plan.target.caps.ptx else alone
    tiles = np.array([spec.groups(plan.target.batch) for spec in plan.specs], int)
    stamps = {x: np.zeros((tiles[x.steps].sum(), 3), np.int64) for x in launches if x.persistent}
    with driver.driver_errors("profiling the model"):
        traces = {launch: executor.device.upload(readings) for launch, readings in stamps.items()}
        kernels = executor.dispatch(executor.device.queue(profiling=True), launches, plan.zero_copy, traces)
        for _ in range(_ROUNDS if launches else 0):
            events, found = kernels.enqueue(), [np.zeros((1, 2))]
            kernels.queue.finish()
            for launch, event in zip(launches, events):
                if launch.persistent:
                    driver.copy(kernels.queue, stamps[launch], traces[launch])
                    _, ready, done = ((stamps[launch] - stamps[launch].min()) / 1000).T
                    firsts = np.cumsum([0, *tiles[launch.steps][:-1]])
                    own = np.stack([np.minimum.reduceat(ready, firsts), np.maximum.reduceat(done, firsts)], axis=1)
                else:
                    own = np.array([[0, driver.microseconds(event, event)]])
                found.append(own + found[-1].max())
            rounds.append(np.concatenate(found[1:]))
    return [Span(start, end) for start, end in np.median(rounds, axis=0).tolist()] if rounds else []
