"""Work-groups that wait for each other must never hang or read stale memory."""

import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pyopencl.array as cla
import pytest

from cases import CASES
from cases.base import Recipe
from support import HOPPER, allocated, assert_matches, oracle, ours, plan_of, separate_launches
from tflrun.compiler.layout import ARENA
from tflrun.compiler.lower import sources
from tflrun.errors import OperatorError
from tflrun.kernels.codegen import entry
from tflrun.opencl import discovery, driver
from tflrun.perf.timing import caller
from tflrun.verify.random_inputs import random_inputs
from tools.builder import const


def branches():
    """Long enough to reuse each part of its arena many times, with branches that run side by side."""
    r = Recipe(0)
    x = r.conv(r.conv(r.x("int8", (1, 24, 24, 8)), 96, 1, 8), 16, 1, 96)
    for _ in range(8):
        x = r.rescaling("ADD", [r.conv(r.conv(x, 32, 3, 16), 16, 1, 32), r.conv(r.conv(x, 8, 3, 16), 16, 1, 8)], 0.12)
    return r.finish(x)


def count_wrong_results(device, invocations):
    content = branches()
    interpreter = allocated(content, discovery.find(device) if isinstance(device, str) else device)
    feeds, call = [random_inputs(interpreter, seed) for seed in range(7)], caller(interpreter)
    expected = [oracle(content, feed)[0] for feed in feeds]
    assert len({result.tobytes() for result in expected}) == 7
    return sum(
        not np.array_equal(call(feeds[iteration % 7])[0], expected[iteration % 7]) for iteration in range(invocations)
    )


def state_of(interpreter):
    """The queue of a model's one persistent kernel, its buffer of counters, and a copy of that."""
    executor = interpreter._session.first.executor
    (kernel,) = executor._on_host_memory.kernels
    state = next(iter(kernel._bound.values()))
    driver.copy(
        executor.queue,
        words := np.empty((state.size // 4 // entry.COUNTER_WORDS, entry.COUNTER_WORDS), np.uint32),
        state,
    )
    return executor.queue, state, words


def test_two_processes_share_the_opencl_device(device):
    invocations = 10_000 if device.kind == "gpu" else 50
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert list(
            pool.map(count_wrong_results, [discovery.selector(device)] * 2, [invocations] * 2, timeout=600)
        ) == [0, 0]


@pytest.mark.parametrize("units", [1, 3, 4000], ids=["one-unit", "few-units", "more-groups-than-fit"])
def test_any_number_of_resident_groups(units, device):
    assert (
        count_wrong_results(
            device.assuming(replace(device.caps, compute_units=units)), 500 if device.kind == "gpu" else 10
        )
        == 0
    )


def test_a_cpu_whose_threads_lost_their_cores_goes_on_with_one_on_opencl(device):
    if not (device.caps.cpu and device.caps.persistent and platform.machine() == "x86_64"):
        pytest.skip("only PoCL's threads on x86-64 leave")
    interpreter = allocated(content := branches(), device)
    call, feed = caller(interpreter), random_inputs(interpreter, 0)
    queue, state, words = state_of(interpreter)
    first, second = words[1:].reshape(2, -1, entry.COUNTER_WORDS)
    first[0, 1] = 1000  # many losses, the last of them long ago
    driver.copy(queue, state, words)
    for losses in (1000, 0):
        assert_matches(call(feed), oracle(content, feed))
        driver.copy(queue, words, state)
        assert first[0, 1] == losses
    assert second[0, 1] < 1000, "the next launch has all threads again"


@pytest.mark.parametrize(
    "name", ["inverted-residuals-uint8", "dense-block-float32", "TFLite_Detection_PostProcess-fast-uint8"]
)
def test_one_launch_for_each_kernel_on_opencl(name, device):
    case, plain = CASES[name], device.assuming(replace(separate_launches(device).caps, host_memory=False))
    assert_matches(ours(case.content, case.feed, plain), oracle(case.content, case.feed))


def test_a_graph_in_several_programs_on_opencl(device, monkeypatch):
    monkeypatch.setattr("tflrun.compiler.launches.programs", lambda specs, target: [range(5), range(5, len(specs))])
    assert count_wrong_results(device, 7) == 0


def test_steps_that_touch_the_same_memory_are_ordered():
    plan = plan_of(branches(), HOPPER)
    before = []
    for waits in plan.waits:
        before.append({*waits}.union(*(before[other] for other in waits)))

    def meet(a, b):
        (buffer_a, start_a), (buffer_b, start_b) = plan.layout.places[a], plan.layout.places[b]
        return buffer_a == buffer_b == ARENA and start_a < start_b + b.nbytes and start_b < start_a + a.nbytes

    reuses = 0
    for later, step in enumerate(plan.steps):
        for earlier, other in enumerate(plan.steps[:later]):
            overwrites = any(meet(step.output.storage, used) for used in (other.output.storage, *sources(other)))
            reuses += overwrites
            assert earlier in before[later] or not (overwrites or other.output.storage in sources(step))
    assert reuses > 20
    assert any(later - 1 not in before[later] for later in range(1, len(before))), "no branch runs beside another"


@pytest.fixture
def gpu(device):
    """On a CPU the GPU's kernels run with work-groups of one, for which waiting is safe there."""
    return device.assuming(replace(device.caps, cpu=False, local_bytes=32768, vector_width=4))


@pytest.mark.parametrize("name", ["WHILE-from-data-float32", "variables-float32", "lstm-plain-int8"])
def test_state_beside_host_memory_on_opencl(name, gpu):
    assert_matches(ours(CASES[name].content, CASES[name].feed, gpu), CASES[name].expected)


def test_an_empty_input_and_an_error_flag_in_host_memory_on_opencl(gpu):
    r = Recipe(0)
    nothing = r.op("SUM", [r.x("float32", (3, 0)), const([1])])
    content = r.finish([nothing, r.op("DIV", [r.x("int32", (2,)), r.x("int32", (2,), [3, 4])])])
    call = caller(allocated(content, gpu))
    with pytest.raises(OperatorError, match="division by zero"):
        call([*r.feed[:2], np.int32([3, 0])])
    assert_matches(call(r.feed), oracle(content, r.feed))


@pytest.fixture
def zero_copy_gpu(gpu, monkeypatch):
    """However slow the estimates of its steps are."""
    monkeypatch.setattr("tflrun.compiler.plan.SHORT_STEP_US", 1e12)
    return gpu


def with_a_large_output():
    r = Recipe(0)
    x, y = r.x("int32", (600_000,), np.arange(600_000)), r.x("int32", (2,), [3, 4])
    return r.finish([r.op("DIV", [y, y]), r.op("ADD", [x, x])]), r.feed


@pytest.mark.parametrize("prefetched", [True, False])
def test_large_outputs_in_pinned_memory_belong_to_the_caller_on_opencl(prefetched, zero_copy_gpu, monkeypatch):
    monkeypatch.setattr("tflrun.compiler.plan._ZERO_COPY_BYTES", prefetched << 23)
    content, (x, y) = with_a_large_output()
    interpreter = allocated(content, zero_copy_gpu)
    assert interpreter._session.first.executor.plan.zero_copy == prefetched
    call, index = caller(interpreter), interpreter.get_output_details()[1]["index"]
    address = call([x, y])[1].ctypes.data
    with pytest.raises(OperatorError, match="division by zero"):
        call([x, 0 * y])
    kept = [call([x + n, y]) for n in range(5)]
    assert kept[0][1].ctypes.data == address and not kept[0][1].flags.owndata
    changed, view = kept.pop()[1], kept.pop(0)[1][7:]
    changed[:] = interpreter.get_tensor(index)[:] = -1
    assert (interpreter.get_tensor(index) == 2 * (x + 4)).all() and (interpreter.tensor(index)() == 2 * (x + 4)).all()
    interpreter.close()
    assert (view == 2 * x[7:]).all()
    assert all((ones == 1).all() and (doubled == 2 * (x + n)).all() for n, (ones, doubled) in enumerate(kept, 1))


def test_a_prefetched_output_that_nobody_took_never_outlives_its_value_on_opencl(zero_copy_gpu):
    gpu, (content, (x, y)) = zero_copy_gpu, with_a_large_output()
    interpreter = allocated(content, gpu)
    source, index = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[1]["index"]
    caller(interpreter, outputs=[])([x, y])
    assert interpreter._session.outputs[index].prefetched is not None
    assert (interpreter.tensor(index)() == 2 * x).all()
    caller(interpreter, outputs=[])([x, y])
    interpreter.set_tensor(source, cla.to_device(gpu.queue(), x + 1))
    interpreter.invoke()
    assert (interpreter.get_tensor(index) == 2 * x + 2).all()
    caller(interpreter, outputs=[])([x, y])
    interpreter.set_tensor(index, cla.to_device(gpu.queue(), -x))
    assert (interpreter.get_tensor(index) == -x).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_copy_of_a_pinned_output_on_opencl(zero_copy_gpu):
    content, feed = with_a_large_output()
    doubled = caller(allocated(content, zero_copy_gpu))(feed)[1]
    if not (child := os.fork()):
        right, doubled[:] = (doubled == 2 * feed[0]).all(), 0
        os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0 and (doubled == 2 * feed[0]).all()


def test_weights_that_the_graph_computes_are_waited_for_on_opencl(gpu):
    r = Recipe(0)
    x, w = r.x("float32", (4, 2048)), r.x("float32", (8, 2048))
    content = r.finish(r.op("FULLY_CONNECTED", [x, r.op("SOFTMAX", [w], beta=1.0), None]))
    interpreter = allocated(content, gpu)
    feeds, call = [random_inputs(interpreter, seed) for seed in range(3)], caller(interpreter)
    expected = [oracle(content, feed) for feed in feeds]
    for iteration in range(1500):
        assert_matches(call(feeds[iteration % 3]), expected[iteration % 3])


def test_busy_steps_of_one_wave_get_a_compute_unit_for_each_group():
    def groups_per_unit(side):
        r = Recipe(0)
        x = r.x("float32", (1, side, side, 64))
        for _ in range(4):
            x = r.conv(r.depthwise(x, 64, 5, padding="SAME"), 64, 1, 64)
        return plan_of(r.finish(x), HOPPER).target.caps.groups_per_unit

    assert (groups_per_unit(48), groups_per_unit(8)) == (1, 2)


def test_a_table_that_local_memory_cannot_hold_stays_in_global_memory():
    plan = plan_of(branches(), HOPPER)
    places = plan.layout.places | dict.fromkeys(plan.constants, entry.Place(0, 0))
    scratch = max(spec.local_bytes for spec in plan.specs)
    tight = replace(plan.target, caps=replace(HOPPER, local_bytes=scratch + 64, large_local_bytes=0))
    made = (entry.persistent(plan.specs, plan.waits, range(len(plan.specs)), places, x) for x in (plan.target, tight))
    assert ["#define RECORDS local" in program.source for program in made] == [True, False]
