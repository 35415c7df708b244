"""Inputs of free length, which share shape-generic kernels."""

from unittest import mock

import numpy as np
import pytest

from cases.base import Recipe
from cases.control import BOOL, following, loop
from support import CPU, HOPPER, allocated, assert_matches, litert_interpreter, oracle
from tflrun import Interpreter, loader
from tflrun.compiled_model import CompiledModel
from tflrun.compiler.passes.specialize import specialize
from tflrun.compiler.plan import plan_generic
from tflrun.kernels.expr import Code
from tflrun.kernels.generic import entry, sizes
from tflrun.kernels.target import Target
from tflrun.opencl.device import Device
from tflrun.perf.timing import caller
from tflrun.runtime import tiers
from tools.builder import Tensor, const


def sound(r, dtype="int8"):
    x = r.op("RESHAPE", [r.x(dtype, (1, 64)), const([1, 1, -1, 1])])
    x = r.conv(x, 16, (1, 8), 1, stride_w=4, padding="SAME", fused_activation_function="RELU")
    x = r.conv(r.depthwise(x, 16, (1, 3), padding="SAME"), 16, (1, 3), 16, stride_w=2, padding="SAME")
    return r.filtered("FULLY_CONNECTED", r.rescaling("MEAN", [x, const([1, 2])]), (5, 16))


def text(r):
    x = r.op("GATHER", [r.constant(Tensor("float32", (50, 32))), r.x("int32", (1, 4), [1, 2, 3, 4])], Tensor())

    def heads():
        projected = r.filtered("FULLY_CONNECTED", x, (32, 32), keep_num_dims=True)
        return r.op("TRANSPOSE", [r.op("RESHAPE", [projected, const([1, -1, 2, 16])]), const([0, 2, 1, 3])])

    scores = r.op("SOFTMAX", [r.op("BATCH_MATMUL", [heads(), heads()], adj_y=True)], beta=0.25)
    mixed = r.op("TRANSPOSE", [r.op("BATCH_MATMUL", [scores, heads()]), const([0, 2, 1, 3])])
    return r.op("MEAN", [r.op("ADD", [r.op("RESHAPE", [mixed, const([1, -1, 32])]), x]), const([1])])


def looping(r):
    """Adds up the rows, one in each iteration."""
    x = r.x("float32", (4, 3))
    rows = r.op("GATHER", [r.op("SHAPE", [x], Tensor("int32"), out_type="int32"), const(0)])

    def body(i, n, total, x):
        return [following(r, i), n, r.op("ADD", [total, r.op("GATHER", [x, i])]), x]

    start = [const(0), rows, const([0, 0, 0], "float32"), x]
    return loop(r, start, lambda i, n, *_: r.op("LESS", [i, n], BOOL), body)[2]


def built(recipe):
    r = Recipe(0)
    return r.finish(recipe(r)), r


def resized(interpreter, x):
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], x.shape)
    interpreter.allocate_tensors()
    return caller(interpreter)([x])


@pytest.fixture
def fresh(device):
    return Device(device.handle, device.context, device.caps)


@pytest.fixture
def generic_at_once(monkeypatch):
    monkeypatch.setenv("TFLRUN_MAX_SPECIALIZED_SHAPES", "0")


@pytest.mark.parametrize(
    ("recipe", "caps", "lengths"), [(sound, HOPPER, range(900, 9800, 89)), (text, CPU, range(1, 101))]
)
def test_a_hundred_lengths_bring_new_kernels_at_most_seven_times(recipe, caps, lengths):
    """Two further builds are those of the shapes that come first."""
    graph, seen, builds = loader.load_bytes(built(recipe)[0]).graphs[0], set(), 0
    for length in lengths:
        plan = plan_generic(specialize(graph, {graph.inputs[0]: (1, length)}, {}).graph, Target(caps), (), {})
        texts = {entry.text(spec, 1) for spec in plan.specs}
        builds, seen = builds + bool(texts - seen), seen | texts
    assert len(lengths) == 100 and builds <= 7


def test_new_lengths_need_no_opencl_build_and_stay_exact(fresh, generic_at_once):
    content, r = built(sound)
    interpreter, theirs = Interpreter(model_content=content, device=fresh), litert_interpreter(content)
    for length in (1001, 333, 1234, 5003, 702):
        x = r.data("int8", (1, length))
        assert np.array_equal(resized(interpreter, x), resized(theirs, x))
    assert fresh.builds == 1


def test_a_loop_over_the_length_needs_no_further_opencl_build(fresh, generic_at_once):
    content, r = built(looping)
    interpreter, builds = Interpreter(model_content=content, device=fresh), []
    for length in (5, 9, 30):
        x = r.data("float32", (length, 3))
        assert_matches(resized(interpreter, x), [x.sum(axis=0)])
        builds.append(fresh.builds)
    assert builds[0] == builds[-1]


def test_the_first_shapes_and_those_that_recur_get_opencl_kernels_of_their_own(device, monkeypatch):
    monkeypatch.setattr(tiers, "_SECONDS", 0)
    r = Recipe(0)
    interpreter = Interpreter(model_content=r.finish(r.op("NEG", [r.x("float32", (3,))])), device=device)

    def is_generic(length):
        x = r.data("float32", (length,))
        assert np.array_equal(resized(interpreter, x), [-x])
        return interpreter._session.first.executor.plan.target.generic

    assert [*map(is_generic, (3, 5, 7, 3))] == [False, False, True, False]
    assert [is_generic(7) for _ in range(9)] == [True] * 7 + [False] * 2
    monkeypatch.setattr("tflrun.runtime.backend._MOST_GENERIC_US", 0)
    assert not is_generic(9)


def test_a_compiled_model_s_new_lengths_need_no_opencl_build(fresh, generic_at_once):
    r = Recipe(0)
    model = CompiledModel.from_buffer(r.finish(r.op("NEG", [r.x("float32", (3,))])), device=fresh)
    for length in (5, 7, 9):
        model.resize_input_tensor(0, [length], strict=False)
        (x,), (y,) = model.create_input_buffers(0), model.create_output_buffers(0)
        x.write(data := r.data("float32", (length,)))
        model.run_by_index(0, [x], [y])
        assert np.array_equal(y.read(length, np.float32), -data)
    assert fresh.builds == 1


def test_generic_opencl_kernels_serve_a_batch(device, generic_at_once):
    r = Recipe(0)
    content = r.finish(r.conv(r.x("int8", (1, 5, 3, 6)), 10, 2, 3, padding="SAME"))
    x = r.data("int8", (2, 5, 3, 6))
    interpreter = allocated(content, device, batch_size=2)
    assert interpreter._session.first.executor.plan.target.generic
    assert np.array_equal(caller(interpreter)([x]), caller(allocated(content, "numpy", batch_size=2))([x]))


def test_what_c_needs_as_a_constant_stays_one():
    text = "#define BOTH (A * B)\n#if BOTH\n#endif\nVEC(T) sums[C][2];\nif (D) sums[E] = CAT(float, F) * 1.5e-3f * 40;"
    numbers = []
    code = sizes.in_code(
        Code(text, dict(zip("ABCDEFG", range(10, 17))), helpers="G"), lambda n: numbers.append(n) or "n"
    )
    assert numbers == [13, 14, 40] and code.text == text.replace("40", "n")


def window(shape, count, kind="int32", strides=None, **options):
    r = Recipe(0)
    inputs = r.x("float32", shape), r.parameter([0] * count, kind), r.parameter([1] * count, kind)
    return r.finish(r.op("STRIDED_SLICE", [*inputs, const(strides or [1] * count, kind)], **options)), r.feed[0]


@pytest.mark.parametrize("offset", [False, True])
def test_a_slice_at_a_place_from_data_takes_one_plan(backend, offset):
    content, x = window((20, 3), 1, offset=offset)
    interpreter, plans = allocated(content, backend), set()
    for i in (0, 7, 16, -9):
        (result,) = caller(interpreter)([x, np.int32([i]), np.int32([4 if offset else i + 4])])
        assert np.array_equal(result, x[i : i + 4])
        plans.add(interpreter._session.ran[-1].executor)
    assert len(plans) == 1


@pytest.mark.parametrize(
    ("options", "index"),
    [
        ({"strides": [2, 1, 3]}, lambda a, b: np.s_[a[0] : b[0] : 2, a[1] : b[1], a[2] : b[2] : 3]),
        ({"strides": [1, -1, 1]}, lambda a, b: np.s_[a[0] : b[0], a[1] : b[1] : -1, a[2] : b[2]]),
        ({"strides": [-1, 1, 1], "begin_mask": 3, "end_mask": 5}, lambda a, b: np.s_[::-1, : b[1], a[2] :]),
        ({"ellipsis_mask": 1, "new_axis_mask": 2, "kind": "int64"}, lambda a, b: np.s_[..., None, a[2] : b[2]]),
        ({"shrink_axis_mask": 1}, lambda a, b: np.s_[a[0], a[1] : b[1], a[2] : b[2]]),
    ],
)
def test_slices_with_bounds_from_data_equal_numpys(options, index):
    content, x = window((7, 5, 9), 3, **options)
    call, random = caller(allocated(content, "numpy")), np.random.default_rng(0)
    for a, b in random.integers(-6, 7, (40, 2, 3)).astype(options.get("kind", "int32")):
        assert np.array_equal(call([x, a, b])[0], x[index(a, b)])


def test_an_opencl_device_works_out_the_bounds_of_a_slice_from_its_own_results(device):
    r = Recipe(0)
    x = r.x("float32", (100,))
    begin = r.op("RESHAPE", [r.op("ARG_MAX", [x, const(0)], Tensor("int32"), output_type="int32"), const([1])])
    begin = r.op("SUB", [begin, const(50)])
    content = r.finish(r.op("STRIDED_SLICE", [x, begin, r.op("ADD", [begin, const(4)]), const([1])]))
    call = caller(allocated(content, device))
    for i in (3, 40, -7, -2):
        x = np.roll(np.arange(100, dtype=np.float32), i + 51)
        assert np.array_equal(call([x])[0], x[i : i + 4])


def test_one_run_behind_a_slow_compiler_takes_generic_kernels_in_several_programs_on_opencl(device, monkeypatch):
    builders = mock.Mock(most=2, build=lambda build, texts, caps: [*map(build, texts)])
    r = Recipe(0)
    content, slow = r.finish([sound(r), text(r)]), device.assuming(device.caps)
    monkeypatch.setitem(vars(slow), "builders", builders)
    interpreter = Interpreter(model_content=content, device=slow)
    interpreter.open_model.backend.runs_once = True
    interpreter.allocate_tensors()
    assert_matches(caller(interpreter)(r.feed), oracle(content, r.feed))
    assert interpreter._session.first.generic and slow.builds == 3 and builders.start.called
