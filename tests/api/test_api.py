"""`Interpreter`, beside LiteRT's where they should agree."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from ai_edge_litert.interpreter import Interpreter as LiteRT

import tflrun
from cases import CASES
from cases.base import Recipe
from support import allocated, assert_matches, oracle, ours
from tflrun import Interpreter
from tflrun.perf.timing import caller
from tflrun.verify.random_inputs import random_inputs
from tools.builder import Tensor, const, pack

COLOURS = Path(__file__).parents[2] / "models/colours.tflite"
PICTURE = np.zeros((1, 16, 16, 3), np.int8)


@pytest.mark.parametrize(
    "content", [COLOURS.read_bytes(), CASES["CONV_2D-weights-as-inputs-int8"].content], ids=["colours", "per-channel"]
)
def test_details_are_litert_s(content):
    mine, theirs = Interpreter(model_content=content, device="numpy"), LiteRT(model_content=content)
    np.testing.assert_equal(mine.get_input_details(), theirs.get_input_details())
    mine.allocate_tensors(), theirs.allocate_tensors()
    np.testing.assert_equal(mine.get_output_details(), theirs.get_output_details())


def ready(kind):
    interpreter = kind(COLOURS)
    interpreter.allocate_tensors()
    return interpreter


MISTAKES = {
    "no model": lambda kind: kind(),
    "two models": lambda kind: kind(COLOURS, COLOURS.read_bytes()),
    "missing file": lambda kind: kind("nowhere.tflite"),
    "garbage": lambda kind: kind(model_content=b"garbage" * 9),
    "truncated": lambda kind: kind(model_content=COLOURS.read_bytes()[:500]),
    "no threads": lambda kind: kind(COLOURS, num_threads=0),
    "set too early": lambda kind: kind(COLOURS).set_tensor(0, PICTURE),
    "get too early": lambda kind: kind(COLOURS).get_tensor(0),
    "invoke too early": lambda kind: kind(COLOURS).invoke(),
    "wrong type": lambda kind: ready(kind).set_tensor(0, PICTURE.astype(np.uint8)),
    "wrong rank": lambda kind: ready(kind).set_tensor(0, PICTURE[0]),
    "wrong index": lambda kind: ready(kind).set_tensor(99, PICTURE),
    "negative index": lambda kind: ready(kind).get_tensor(-1),
    "name for index": lambda kind: ready(kind).set_tensor("picture", PICTURE),
    "open length": lambda kind: ready(kind).resize_tensor_input(0, [None, 8, 8, 3]),
    "text for bytes": lambda kind: kind(model_content=str(COLOURS)),
    "strict resize": lambda kind: ready(kind).resize_tensor_input(0, [1, 8, 8, 3], strict=True),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_errors_are_ours_and_of_litert_s_type(mistake, monkeypatch):
    monkeypatch.setenv("TFLRUN_DEVICE", "numpy")
    with pytest.raises((ValueError, RuntimeError, TypeError)) as theirs:
        mistake(LiteRT)
    with pytest.raises(theirs.type) as mine:
        mistake(Interpreter)
    assert isinstance(mine.value, tflrun.Error)


def test_tensors_are_copies_and_inputs_survive(backend):
    interpreter = allocated(COLOURS.read_bytes(), backend)
    picture, index = (
        np.broadcast_to(np.int8([-128, 127, -128]), (1, 16, 16, 3)),
        interpreter.get_output_details()[0]["index"],
    )
    interpreter.set_tensor(np.int64(0), picture)
    interpreter.invoke()
    interpreter.get_tensor(index)[:] = 0
    assert interpreter.get_tensor(index).argmax() == 1
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert np.array_equal(interpreter.get_tensor(0), picture) and interpreter.get_tensor(index).argmax() == 1
    assert interpreter.get_tensor(1).tolist() == [1, 2]


def test_intermediates_need_the_flag(backend):
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        allocated(COLOURS.read_bytes(), backend).get_tensor(2)
    preserving = allocated(COLOURS.read_bytes(), backend, experimental_preserve_all_tensors=True)
    assert caller(preserving, [2])([PICTURE + 5])[0].tolist() == [[5, 5, 5]]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_refused_call_of_a_signature_keeps_the_state(batch):
    add = Interpreter(COLOURS.with_stem("totals"), device="numpy", batch_size=batch).get_signature_runner()
    rows = np.ones((batch, 3), np.float32)
    add(rows=rows)
    with pytest.raises(tflrun.InputError, match="must be float32"):
        add(rows=np.ones((5, 3), np.float64 if batch == 1 else np.float32))
    assert np.array_equal(add(rows=rows)["total"], 2 * rows)


def test_one_message_lists_all_that_is_missing():
    r = Recipe(0)
    x = r.op("Mystery", [r.op("LSH_PROJECTION", [r.x("float32", (2,))])])
    y = r.op("RELU", [r.given(Tensor("complex64", (2,)), [1, 2])])
    interpreter = Interpreter(model_content=r.finish([x, y]), device="numpy")
    with pytest.raises(RuntimeError, match=r"LSH_PROJECTION, Mystery, RELU \(complex64\)"):
        interpreter.allocate_tensors()


def test_a_missing_device_is_an_error():
    with pytest.raises(tflrun.DeviceError, match="no such card"):
        Interpreter(COLOURS, device="no such card")


def resizer():
    r = Recipe(0)
    return r.finish(r.op("RESIZE_BILINEAR", [r.x("float32", (1, 4, 4, 3)), r.parameter([8, 8])])), r.feed[0]


def test_opencl_builds_and_allocates_nothing_for_sizes_seen_before(device, monkeypatch):
    content, x = resizer()
    call = caller(allocated(content, device))
    for size in ([8, 8], [5, 7]):
        call([x, np.int32(size)])
    for name in ("Program", "Buffer", "Kernel"):
        monkeypatch.delattr(cl, name)
    for size in ([8, 8], [5, 7]):
        assert_matches(call([x, np.int32(size)]), oracle(content, [x, np.int32(size)]))


def test_resizing_an_input_replans(backend):
    case = CASES["atrous-computed-paddings-float32"]
    mine, theirs = allocated(case.content, backend), LiteRT(model_content=case.content)
    for shape in ([2, 6, 7, 4], [1, 9, 8, 4]):
        for interpreter in (mine, theirs):
            interpreter.resize_tensor_input(0, shape)
            interpreter.allocate_tensors()
        feed = random_inputs(mine)
        assert_matches(caller(mine)(feed), caller(theirs)(feed))


def invalid(name, shape, *parameters, result=None, outputs=1, **options):
    def build(r, make):
        x = r.x("int8", shape)
        inputs = [make(parameters[0]), x] if name == "SPLIT" else [x, *map(make, parameters)]
        return r.op(name, inputs, [result or r.specs[x].like()] * outputs, **options)

    return name, build


NONE = [[0, 0], [0, 0]]
INVALID = {
    r"block shape \[0, 2\]": invalid("SPACE_TO_BATCH_ND", (1, 4, 4, 1), [0, 2], NONE),
    r"\[3, 2\] does not divide the size \[4, 4\]": invalid("SPACE_TO_BATCH_ND", (1, 4, 4, 1), [3, 2], NONE),
    r"paddings \[\[-1, 1\], \[0, 0\]\]": invalid("SPACE_TO_BATCH_ND", (1, 4, 4, 1), [2, 2], [[-1, 1], [0, 0]]),
    r"quantisation changes .* to 0.5, 3": invalid(
        "SPACE_TO_BATCH_ND", (1, 4, 4, 1), [2, 2], NONE, result=Tensor("int8", (), 0.5, 3)
    ),
    r"block shape \[-1, -1\]": invalid("BATCH_TO_SPACE_ND", (4, 2, 2, 1), [-1, -1], NONE),
    r"does not divide the batch of 3": invalid("BATCH_TO_SPACE_ND", (3, 2, 2, 1), [2, 2], NONE),
    r"crops \[\[0, 0\], \[0, -1\]\]": invalid("BATCH_TO_SPACE_ND", (4, 2, 2, 1), [2, 2], [[0, 0], [0, -1]]),
    r"beyond the size \[4, 4\]": invalid("BATCH_TO_SPACE_ND", (4, 2, 2, 1), [2, 2], [[3, 2], [0, 0]]),
    r"axis -3": invalid("SPLIT", (4, 4), -3, outputs=2, num_splits=2),
    r"length 4 cannot be split into 3": invalid("SPLIT", (4, 4), 0, outputs=3, num_splits=3),
    r"sizes \[3, 2\]": invalid("SPLIT_V", (4, 4), [3, 2], 0, outputs=2, num_splits=2),
    r"size \[0, 4\]": invalid("RESIZE_NEAREST_NEIGHBOR", (1, 2, 2, 1), [0, 4]),
    r"more than 2147483647 elements": invalid("RESIZE_NEAREST_NEIGHBOR", (1, 2, 2, 1), [50000, 50000]),
    r"align_corners and half_pixel_centers": invalid(
        "RESIZE_BILINEAR", (1, 2, 2, 1), [4, 4], align_corners=True, half_pixel_centers=True
    ),
}


@pytest.mark.parametrize("reason", INVALID)
def test_invalid_parameters_are_refused_as_soon_as_they_are_known(reason, backend):
    name, build = INVALID[reason]
    message, constant, given = rf"{name} \(operator 0\): .*{reason}", Recipe(0), Recipe(0)
    with pytest.raises(tflrun.OperatorError, match=message):
        allocated(constant.finish(build(constant, const)), backend)
    content = given.finish(build(given, given.parameter))
    with pytest.raises(tflrun.OperatorError, match=message):
        if "quantisation" in reason or "align" in reason:
            allocated(content, backend)
        else:
            caller(allocated(content, backend))(given.feed)


@pytest.mark.parametrize(
    ("name", "bad", "reason"),
    [
        ("GATHER_ND", 4, "out of range"),
        ("GATHER_ND", -1, "out of range"),
        ("GATHER", 4, "out of range"),
        ("FLOOR_DIV", 0, "by zero"),
    ],
)
def test_bad_data_raises_and_leaves_the_interpreter_usable(name, bad, reason, backend):
    r = Recipe(0)
    content = r.finish(r.op("ADD", [r.op(name, [r.x("int32", (4,)), r.parameter([3])]), const(1)]))
    call = caller(allocated(content, backend))
    with pytest.raises(RuntimeError, match=rf"{name} \(operator 0\): .*{reason}"):
        call([r.feed[0], np.int32([bad])])
    assert_matches(call(r.feed), oracle(content, r.feed))


@pytest.mark.parametrize(
    "name", ["heads-float32", "inverted-residuals-int8", "TFLite_Detection_PostProcess-fast-uint8", "ARG_MAX-int8"]
)
def test_a_batch_equals_single_runs(name, backend):
    content = CASES[name].content
    batched, single = allocated(content, backend, batch_size=3), caller(allocated(content, backend))
    feed = random_inputs(batched)
    results = caller(batched)(feed)
    assert [list(x.shape) for x in results] == [detail["shape"].tolist() for detail in batched.get_output_details()]
    for sample in range(3):
        expected = single([x[sample].reshape(like.shape) for x, like in zip(feed, CASES[name].feed)])
        assert_matches([y[sample].reshape(like.shape) for y, like in zip(results, expected)], expected)


@pytest.mark.parametrize("host_memory", [True, False])
def test_large_batches_and_opencl_arrays(host_memory, device):
    r = Recipe(0)
    content = r.finish(r.op("ADD", [r.op("MUL", [r.x("int32", (1, 600, 300)), const(2)]), r.x("int32", (1, 300))]))
    interpreter = allocated(
        content,
        device.assuming(replace(device.caps, host_memory=host_memory and device.caps.host_memory)),
        batch_size=9,
    )
    (a, b), output = (
        (detail["index"] for detail in interpreter.get_input_details()),
        interpreter.get_output_details()[0]["index"],
    )
    queue = cl.CommandQueue(interpreter.context)
    for iteration in range(4):
        x, y = r.data("int32", (9, 600, 300)), r.data("int32", (9, 300))
        interpreter.set_tensor(a, cla.to_device(queue, x) if iteration & 1 else x)
        interpreter.set_tensor(b, cla.to_device(queue, y) if iteration == 1 else y)
        interpreter.invoke()
        assert np.array_equal(interpreter.get_device_tensor(output).get(), 2 * x + y[:, None])
        assert np.array_equal(interpreter.get_tensor(output), 2 * x + y[:, None])
        assert np.array_equal(interpreter.get_tensor(a), x)
    with pytest.raises(ValueError, match="context"):
        interpreter.set_tensor(b, cla.to_device(cl.CommandQueue(cl.Context([device.handle])), y))


def test_padding_is_written_on_every_run(backend):
    r = Recipe(0)
    x = r.given(Tensor("int8", (1, 2, 2, 1), 0.1, -7), [1] * 4)
    (result,) = ours(r.finish(r.op("SPACE_TO_BATCH_ND", [x, const([2, 2]), const([[1, 1], [1, 1]])])), r.feed, backend)
    assert sorted(result.ravel()) == [-7] * 12 + [1] * 4


def test_bad_data_raises_even_where_nothing_reads_the_result(backend):
    r = Recipe(0)
    rows = r.op("GATHER_ND", [r.x("float32", (4, 2)), r.parameter([[0], [9]])])
    content = r.finish(r.op("SPLIT", [const(0), rows], [Tensor()] * 2, num_splits=2)[0])
    with pytest.raises(RuntimeError, match="out of range"):
        ours(content, r.feed, backend)


def test_a_bad_constant_is_refused_even_behind_a_size_that_is_not_yet_known():
    r = Recipe(0)
    x = r.op("RESIZE_BILINEAR", [r.x("float32", (1, 4, 4, 3)), r.parameter([8, 8])])
    with pytest.raises(RuntimeError, match=r"operator 1.*size \[0, 3\]"):
        allocated(r.finish(r.op("RESIZE_BILINEAR", [x, const([0, 3])])), "numpy")


def test_a_batch_takes_the_place_of_an_open_first_axis():
    r = Recipe(0)
    model = r.model(r.op("RELU", [r.x("float32", (1, 8))]))
    model.subgraphs[0].tensors[0].shapeSignature = [-1, 8]
    (detail,) = allocated(pack(model), "numpy", batch_size=2).get_input_details()
    assert detail["shape"].tolist() == detail["shape_signature"].tolist() == [2, 8]
