"""Branches, loops and state: what stays on the device, and what is refused."""

import signal
import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pyopencl as cl
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from cases.control import BOOL, COUNTER, assign, counting, filling, following, handle, loop, set_item, start_with
from support import allocated, assert_matches, litert_interpreter, oracle, ours
from tflrun import loader
from tflrun.perf.timing import caller
from tflrun.runtime import stages
from tools.builder import Tensor, const, pack


def doubling_until(limit):
    r = Recipe(0)
    inputs = [r.parameter(0), r.x("float32", (1000,))]
    return r.finish(loop(r, inputs, counting(r, limit), lambda i, x: [following(r, i), r.op("ADD", [x, x])])), r.feed


@pytest.fixture
def transfers(monkeypatch):
    """The size of each copy between the host and the device."""
    sizes, copy = [], tflrun.opencl.driver.copy

    def counted(queue, sink, source, **options):
        sizes.extend(x.nbytes for x in (sink, source) if isinstance(x, np.ndarray))
        return copy(queue, sink, source, **options)

    monkeypatch.setattr(tflrun.opencl.driver, "copy", counted)
    return sizes


def test_a_loop_with_constant_bounds_is_one_plan_on_opencl(device):
    case = CASES["WHILE-unrolled-float32"]
    session = allocated(case.content, device)._session
    assert session.first.rest is None and session.first.executor.plan.launch_count <= len(
        session.first.runnable.operators
    )


def test_only_a_loop_s_predicates_reach_the_host_on_opencl(device, transfers, monkeypatch):
    content, feed = doubling_until(20)
    interpreter = allocated(content, device)
    caller(interpreter)(feed), caller(interpreter)(feed)
    for name in ("Program", "Buffer", "Kernel"):
        monkeypatch.delattr(cl, name)
    transfers.clear()
    assert np.array_equal(caller(interpreter)(feed)[1], feed[1] * 2**20)
    assert sum(size >= 4000 for size in transfers) == 2  # the input and the result
    assert stages.host_operators(interpreter._session.stages) in ([], ["LESS"])


def test_a_loop_whose_shapes_settle_late_on_opencl(device):
    case = CASES["WHILE-settling-int32"]
    assert_matches(ours(case.content, case.feed, device), case.expected)


def test_a_counting_loop_stops_at_its_limit(backend, monkeypatch):
    case = CASES["WHILE-list-counted-float32"]
    call = caller(allocated(case.content, backend))
    for most in (530, 529, 3, 530):
        monkeypatch.setenv("TFLRUN_MAX_LOOP_ITERATIONS", str(most))
        with pytest.raises(tflrun.LimitError) if most < 530 else nullcontext():
            assert call(case.feed)[0] == 530


def test_a_row_beyond_a_list_is_an_error(backend):
    r = Recipe(0)
    content = r.finish(filling(r, "float32", 530, length=100))
    with pytest.raises(RuntimeError):
        oracle(content, r.feed)
    with pytest.raises(tflrun.OperatorError, match="its list has no such row"):
        ours(content, r.feed, backend)


def test_items_of_several_rows_lengthen_a_list(backend):
    def body(i, rows, item):
        return [following(r, i), set_item(r, rows, i, item, reshaped=False), item]

    r = Recipe(0)
    content = r.finish(loop(r, [r.parameter(0), r.x("int32", (3, 2)), r.x("int32", (1, 2))], counting(r, 2), body)[1])
    result = tflrun.load(content, device=backend)(np.int32(0), np.zeros((3, 2), np.int32), np.int32([[1, 2], [3, 4]]))
    assert result.tolist() == [[1, 2], [1, 2], [3, 4], [0, 0], [0, 0]]


def test_a_counting_loop_reports_its_first_error(backend):
    """The sum's division would fail one iteration after the GATHER, and the counter's later still."""

    def body(i, total, xs):
        share = r.op("DIV", [total, r.op("SUB", [i, const(541)])])
        distance = r.op("SUB", [i, const(550)])
        return [r.op("ADD", [i, r.op("DIV", [distance, distance])]), r.op("ADD", [share, r.op("GATHER", [xs, i])]), xs]

    r = Recipe(0)
    content = r.finish(loop(r, [const(0), r.parameter(1), r.x("int32", (540,))], counting(r, 600), body))
    with pytest.raises(tflrun.OperatorError, match="GATHER"):
        ours(content, r.feed, backend)


@pytest.mark.parametrize("name", ["variables-float32", "lstm-plain-int8"])
def test_state_is_not_copied_between_invocations_on_opencl(name, device, monkeypatch):
    case, moves, copy = CASES[name], [], tflrun.opencl.driver.copy
    call = caller(allocated(case.content, device))
    results = call(case.feed)
    monkeypatch.setattr(
        tflrun.opencl.driver, "copy", lambda queue, *ends, **more: moves.append(ends) or copy(queue, *ends, **more)
    )
    assert_matches(results + call(case.feed) + call(case.feed), case.expected)
    assert not [ends for ends in moves if not any(isinstance(end, np.ndarray) for end in ends)]


def test_a_stream_of_invocations_sees_changes_from_elsewhere_on_opencl(device):
    case = CASES["lstm-plain-float32"]
    variable = next(x for x in loader.load_bytes(case.content).graphs[0].operands.values() if x.is_variable)

    def history(interpreter):
        call, results = caller(interpreter), []
        for change in (
            lambda: None,
            interpreter.reset_all_variables,
            lambda: interpreter.set_tensor(variable.index, np.ones(variable.shape, np.float32)),
            lambda: interpreter.tensor(variable.index)().fill(-1),
        ):
            change()
            results += [x for _ in range(3) for x in call(case.feed)]
        return [*results, interpreter.get_tensor(variable.index)]

    assert_matches(history(allocated(case.content, device)), history(litert_interpreter(case.content)))


def test_a_stream_of_invocations_sees_what_another_signature_assigns(backend):
    r, spec = Recipe(0), Tensor("int32", (2,))

    def assigning(name):
        r.signature(name, {"x": 0}, {"x": 0}, r.subgraph([spec], lambda x: assign(r, handle(r, name), x) or x))

    start_with(r, total=const([0, 0]), step=const([1, 2]))
    total = r.op("ADD", [r.op("READ_VARIABLE", [handle(r, name)], spec) for name in ("total", "step")])
    assign(r, handle(r, "total"), total)
    r.signature("add", {}, {"total": total}), assigning("step"), assigning("total")
    interpreter = tflrun.Interpreter(model_content=r.finish(total), device=backend)
    add, set_step, set_total = map(interpreter.get_signature_runner, ("add", "step", "total"))
    assert [add()["total"].tolist() for _ in range(3)] == [[1, 2], [2, 4], [3, 6]]
    set_step(x=np.int32([10, 20]))
    assert [add()["total"].tolist() for _ in range(2)] == [[13, 26], [23, 46]]
    set_total(x=np.int32([-10, 0]))
    assert [add()["total"].tolist() for _ in range(2)] == [[0, 20], [10, 40]]


def test_state_stays_on_the_opencl_device(device, transfers):
    r, spec = Recipe(0), Tensor("float32", (5000,))
    start_with(r, total=r.constant(spec))
    total = r.op("ADD", [r.op("READ_VARIABLE", [handle(r, "total")], spec), r.x("float32", ())])
    assign(r, handle(r, "total"), total)
    interpreter = allocated(r.finish(r.op("SLICE", [total, const([7]), const([1])])), device)
    transfers.clear()
    results = [caller(interpreter)([np.float32(8)])[0] for _ in range(5)]
    assert np.allclose(np.diff(results, axis=0), 8) and max(transfers, default=0) < 1000


def test_signatures_share_their_variables(backend):
    r, spec = Recipe(0), Tensor("int32", (2,))
    start_with(r, kept=const([1, 2]))
    r.signature("get", {}, {"value": (value := r.op("READ_VARIABLE", [handle(r, "kept")], spec))})
    r.signature("set", {"x": 0}, {"x": 0}, r.subgraph([spec], lambda x: assign(r, handle(r, "kept"), x) or x))
    content = r.finish(value)
    interpreter = tflrun.Interpreter(model_content=content, device=backend)
    get, put = map(interpreter.get_signature_runner, ("get", "set"))
    assert get()["value"].tolist() == [1, 2]
    for x in ([5, 6], [7, 8, 9]):
        put(x=np.int32(x))
        assert get()["value"].tolist() == x
    assert tflrun.check(content, device=backend)


def test_a_handle_can_be_passed_to_a_loop(backend):
    r, spec = Recipe(0), Tensor("int32", (2,))

    def body(i, variable):
        assign(r, variable, r.op("ADD", [r.op("READ_VARIABLE", [variable], spec), i]))
        return [following(r, i), variable]

    start_with(r, total=const([0, 100]))
    _, variable = loop(r, [r.parameter(0), handle(r, "total")], counting(r, 5), body)
    call = caller(allocated(r.finish(r.op("READ_VARIABLE", [variable], spec)), backend))
    assert [call(r.feed)[0].tolist() for _ in range(2)] == [[10, 110], [20, 120]]


@pytest.mark.parametrize(
    "name", ["variables-float32", "WHILE-from-data-float32", "WHILE-list-counted-float32", "IF-else-float32"]
)
def test_each_sample_of_a_batch_has_its_own_state(name, backend):
    case = CASES[name]
    feeds = [[x * factor if x.ndim else x for x in case.feed] for factor in (np.float32(1), np.float32(0.5))]
    stacked = [np.stack(samples) for samples in zip(*feeds)]
    expected = [np.stack(samples) for samples in zip(*(oracle(case.content, feed) for feed in feeds))]
    assert_matches(ours(case.content, stacked, backend, batch_size=2), expected)


def test_a_batch_must_take_one_branch():
    case = CASES["IF-else-float32"]
    with pytest.raises(tflrun.InputError, match="same for the whole batch"):
        ours(case.content, [np.stack([case.feed[0], -case.feed[0]])], "numpy", batch_size=2)


def test_a_loop_stops_at_its_limit_and_the_limit_can_be_raised(backend, monkeypatch):
    content, feed = doubling_until(12)
    call = caller(allocated(content, backend))
    monkeypatch.setenv("TFLRUN_MAX_LOOP_ITERATIONS", "11")
    with pytest.raises(tflrun.LimitError, match=r"WHILE \(operator 0\).*TFLRUN_MAX_LOOP_ITERATIONS"):
        call(feed)
    monkeypatch.setenv("TFLRUN_MAX_LOOP_ITERATIONS", "12")
    assert call(feed)[0] == 12


def test_ctrl_c_ends_a_long_loop_and_leaves_the_interpreter_usable(backend, request, monkeypatch):
    monkeypatch.setenv("TFLRUN_MAX_LOOP_ITERATIONS", str(2**32))  # a million are over before the signal
    content, (start, x) = doubling_until(3)
    call = caller(allocated(content, backend))
    call([start, x])
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    timer = threading.Timer(0.2, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])
    request.addfinalizer(timer.cancel)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        call([np.int32(-(2**31)), x])
    assert np.array_equal(call([start, x])[1], x * 8)


def test_an_endless_loop_of_constants_ends(monkeypatch):
    monkeypatch.setenv("TFLRUN_MAX_LOOP_ITERATIONS", "100")
    r = Recipe(0)
    content = r.finish(loop(r, [const(0)], lambda i: r.op("EQUAL", [i, i], BOOL), lambda i: [following(r, i)]))
    with pytest.raises(tflrun.LimitError):
        ours(content, [], "numpy")


def test_a_failed_invocation_leaves_the_state_as_it_was(backend):
    r = Recipe(0)
    start_with(r, count=const(0))
    count = following(r, r.op("READ_VARIABLE", [handle(r, "count")], COUNTER))
    assign(r, handle(r, "count"), count)
    call = caller(allocated(r.finish(r.op("DIV", [count, r.parameter(1)])), backend))
    for count in range(1, 4):
        assert call([np.int32(1)]) == [count]
        with pytest.raises(tflrun.OperatorError, match="division by zero"):
            call([np.int32(0)])


def test_a_variable_must_be_assigned_before_it_is_read():
    r = Recipe(0)
    with pytest.raises(tflrun.OperatorError, match=r"READ_VARIABLE \(operator 1\): the variable has not been assigned"):
        allocated(r.finish(r.op("READ_VARIABLE", [handle(r, "never")], COUNTER)), "numpy")


def test_an_error_in_a_branch_names_its_graph():
    r = Recipe(0)
    inner = r.subgraph([Tensor(shape=(3,))], lambda x: r.op("ADD", [x, const([1, 2], "float32")]))
    content = r.finish(r.op("STABLEHLO_COMPOSITE", [r.x("float32", (3,))], decomposition_subgraph_index=inner))
    with pytest.raises(tflrun.OperatorError, match=r"ADD \(operator 0 of graph 1\)"):
        allocated(content, "numpy")


def test_the_cache_of_plans_is_bounded():
    r = Recipe(0)
    interpreter = allocated(r.finish(r.op("TILE", [r.x("float32", (2,)), r.parameter([1])])), "numpy")
    for count in range(200):
        assert len(caller(interpreter)([r.feed[0], np.int32([count])])[0]) == 2 * count
    assert len(interpreter._session._staged._stages) <= 3 * stages.CACHED_PLANS


def test_cached_plans_stay_within_the_largest_allocation_on_opencl(device, monkeypatch):
    monkeypatch.setenv("TFLRUN_MAX_SPECIALIZED_SHAPES", "9")
    r = Recipe(0)
    content = r.finish(r.op("NEG", [r.x("float32", (1000,))]))
    interpreter = allocated(content, device.assuming(replace(device.caps, max_allocation=30_000)))
    for length, kept in ((1001, 2), (1002, 3), (1003, 3), (7000, 1)):
        interpreter.resize_tensor_input(0, [length])
        interpreter.allocate_tensors()
        assert len(interpreter._session._staged._stages) == kept
    assert (caller(interpreter)([np.ones(7000, np.float32)])[0] == -1).all()


def test_the_plans_of_loops_count_toward_that_bound_on_opencl(device):
    content, (start, _) = doubling_until(3)
    interpreter = allocated(content, device.assuming(replace(device.caps, max_allocation=20_000)))
    for length in range(1000, 1004):
        interpreter.resize_tensor_input(interpreter.get_input_details()[1]["index"], [length])
        interpreter.allocate_tensors()
        assert (caller(interpreter)([start, np.ones(length, np.float32)])[1] == 8).all()
    cached = interpreter._session._staged._stages.values()
    assert [stage.device_bytes > 8000 for stage in cached if stage.loops] in ([True], [True, True])


@pytest.mark.parametrize("start", [4096, 5 << 30])
def test_buffers_behind_the_flatbuffer(start, backend, tmp_path):
    case = CASES["CONV_2D-pointwise-int8"]
    r = Recipe(0)
    model = r.model(case.recipe(r))
    behind = [(buffer, bytes(buffer.data)) for buffer in model.buffers if buffer.data is not None]
    expected, tail = oracle(pack(model), r.feed), b""
    for buffer, data in behind:
        buffer.data, buffer.offset, buffer.size = None, start + len(tail), len(data)
        tail += data.ljust(-(-len(data) // 16) * 16, b"\0")
    with (tmp_path / "model.tflite").open("wb") as file:
        file.write(pack(model))
        file.seek(start)  # this leaves a hole, which takes no room
        file.write(tail)
    assert_matches([tflrun.load(file.name, device=backend)(*r.feed)], expected)


def test_check_follows_state_and_finds_a_fault_in_a_later_invocation(monkeypatch):
    case = CASES["variables-float32"]
    report = tflrun.check(case.content, device="numpy")
    assert report and report.outputs[-1][0].endswith("(invocation 4)")
    invoke = tflrun.runtime.session.Session.invoke

    def forgetting(session):
        before = dict(session.variables.values)
        invoke(session)
        session.variables.values |= before

    monkeypatch.setattr(tflrun.runtime.session.Session, "invoke", forgetting)
    report = tflrun.check(case.content, device="numpy")
    assert not report and report.first_difference.operator == "READ_VARIABLE"
