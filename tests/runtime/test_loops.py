"""Loops with fixed shapes run on the device, predicate included: in one work-group, in many, or launch by launch."""

from dataclasses import replace

import numpy as np
import pytest

import tflrun
from cases.base import Recipe
from cases.control import BOOL, counting, following, loop, set_item
from support import allocated, assert_matches, oracle, portable_gpu, separate_launches
from tflrun.compiler import loops
from tflrun.opencl.dispatch import Dispatch
from tflrun.perf.timing import caller
from tools.builder import Tensor, const


@pytest.fixture
def running(device, monkeypatch):
    """An interpreter whose loops take the given form."""

    def make(content, form):
        monkeypatch.setattr(loops, "_one_group_us", lambda plan: 1 if form in ("one group", "portable") else 1e9)
        crowded = device.assuming(replace(device.caps, compute_units=4000))  # more work-groups than tiles
        devices = {"portable": portable_gpu(device), "launches": separate_launches(device), "persistent": crowded}
        return allocated(content, devices.get(form, device))

    return make


@pytest.fixture
def launches(monkeypatch):
    """The dispatches, in the order in which they were enqueued."""
    seen, enqueue = [], Dispatch.enqueue
    monkeypatch.setattr(Dispatch, "enqueue", lambda self: seen.append(self) or enqueue(self))
    return seen


def executor_of(interpreter):
    (found,) = interpreter._session.first.loops.values()
    (stage,) = found.body._stages.values()
    return stage.executor


def recurrence(dtype, rows, units, steps=40):
    """A simple RNN as the converter writes it, from a first step that is data. Its last state and all of them."""
    r = Recipe(0)

    def spec(*shape):
        return Tensor(dtype, shape, 1 / 64 if dtype == "int8" else None, 3 * (dtype == "int8"))

    def dense(x, depth):
        if dtype == "int8":
            weights = const(r.data("int8", (units, depth)).clip(-127), "int8", scale=0.006 / depth**0.5)
        else:
            weights = const(r.random.normal(size=(units, depth)) / 2 / depth**0.5, dtype)
        return r.op("FULLY_CONNECTED", [x, weights, None], spec(rows, units))

    def body(i, h, states, xs):
        h = r.op("ADD", [dense(r.op("GATHER", [xs, i]), 10), dense(h, units)], spec(rows, units))
        return [following(r, i), h, set_item(r, states, i, h), xs]

    start = [r.given(spec(rows, units)), r.constant(spec(steps, rows, units)), r.given(spec(steps, rows, 10))]
    return r.finish(loop(r, [r.parameter(0), *start], counting(r, steps), body)[1:3]), r.feed


@pytest.mark.parametrize(
    ("form", "dtype", "rows", "units"),
    [("persistent", "float32", 1, 301), ("portable", "float32", 1, 301), ("portable", "int8", 3, 50)],
)
def test_a_recurrence_on_opencl(form, dtype, rows, units, running, launches):
    content, feed = recurrence(dtype, rows, units)
    interpreter = running(content, form)
    for first in map(np.int32, (0, 39, 17)):
        feed = [first if not x.ndim else x for x in feed]
        launches.clear()
        assert_matches(caller(interpreter)(feed), oracle(content, feed))
        executor = executor_of(interpreter)
        assert launches.count(executor._on_device_memory) == 1
    steps = executor.plan.steps
    assert sum(op.name == "FULLY_CONNECTED" for step in steps for op in step.operators) == 1, "one is hoisted"
    assert max(step.output.size for step in steps) == rows * units, "the list is updated in place"
    assert form != "portable" or any("StepProduct" in spec.name for spec in executor.plan.specs)


@pytest.mark.parametrize("form", ["one group", "persistent", "launches"])
def test_a_predicate_from_data_over_several_launches_on_opencl(form, running, monkeypatch):
    """Euclid's algorithm by subtraction, in which the carried tensors change places."""

    def body(count, a, b):
        return [following(r, count), r.op("MINIMUM", [a, b]), r.op("ABS", [r.op("SUB", [a, b])])]

    r = Recipe(0)
    start = [const(0), r.x("int32", ()), r.x("int32", ())]
    content = r.finish(loop(r, start, lambda _, a, b: r.op("GREATER", [b, const(0)], BOOL), body))
    monkeypatch.setattr(loops.LoopPlan, "burst", property(lambda self: 7 if self.in_kernel else 1))
    call = caller(running(content, form))
    for a, b in ((3, 3), (21, 3), (24, 3), (1071, 462), (5, 0), (1, 100)):
        feed = [np.int32(a), np.int32(b)]
        assert_matches(call(feed), oracle(content, feed))


def test_steps_with_barriers_in_one_work_group_on_opencl(running):
    def body(i, x):
        return [following(r, i), r.op("SOFTMAX", [r.op("SOFTMAX", [x], beta=3.0)], beta=9.0)]

    r = Recipe(0)
    content = r.finish(loop(r, [r.parameter(0), r.x("float32", (8, 6))], counting(r, 2), body))
    assert_matches(caller(running(content, "portable"))(r.feed), oracle(content, r.feed))


@pytest.mark.parametrize("form", ["one group", "persistent"])
def test_an_error_ends_the_loop_and_leaves_nothing_behind_on_opencl(form, running, monkeypatch):
    def body(i, total, xs):
        return [following(r, i), r.op("ADD", [total, r.op("GATHER", [xs, i])]), xs]

    def interrupted():
        Dispatch.enqueue(kernels)
        raise KeyboardInterrupt

    r = Recipe(0)
    content = r.finish(loop(r, [r.parameter(0), const(0), r.x("int32", (10,), range(10))], counting(r, 10), body)[1])
    interpreter = running(content, form)
    call, bad = caller(interpreter), [np.int32(-(2**31)), r.feed[1]]
    with pytest.raises(tflrun.OperatorError, match="GATHER"):
        call(bad)
    assert call(r.feed) == [45]
    kernels = executor_of(interpreter)._on_device_memory
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kernels, "enqueue", interrupted)
        call(bad)
    assert call(r.feed) == [45]
