"""Inputs of free length, which share shape-generic kernels."""

import numpy as np
import pytest

from cases.base import Recipe
from cases.control import BOOL, following, loop
from support import CPU, HOPPER, allocated, assert_matches, litert_interpreter
from tflrun import Interpreter, loader
from tflrun.compiler.passes.specialize import specialize
from tflrun.compiler.plan import plan_generic
from tflrun.kernels.expr import Code
from tflrun.kernels.generic import entry, sizes
from tflrun.kernels.target import Target
from tflrun.opencl.device import Device
from tflrun.perf.timing import caller
from tflrun.runtime import backend, tiers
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
    monkeypatch.setattr(backend, "_MOST_GENERIC_US", 0)
    assert not is_generic(9)


@pytest.mark.parametrize("batch", [1, 2])
def test_generic_opencl_kernels_serve_a_batch(device, generic_at_once, batch):
    r = Recipe(0)
    content = r.finish(r.conv(r.x("int8", (1, 5, 3, 6)), 10, 2, 3, padding="SAME"))
    x = r.data("int8", (batch, 5, 3, 6))
    interpreter = allocated(content, device, batch_size=batch)
    assert interpreter._session.first.executor.plan.target.generic
    assert np.array_equal(caller(interpreter)([x]), caller(allocated(content, "numpy", batch_size=batch))([x]))


def test_what_c_needs_as_a_constant_stays_one():
    text = "#define BOTH (A * B)\n#if BOTH\n#endif\nVEC(T) sums[C][2];\nif (D) sums[E] = CAT(float, F) * 1.5e-3f * 40;"
    numbers = []
    code = sizes.in_code(
        Code(text, dict(zip("ABCDEFG", range(10, 17))), helpers="G"), lambda n: numbers.append(n) or "n"
    )
    assert numbers == [13, 14, 40] and code.text == text.replace("40", "n")
