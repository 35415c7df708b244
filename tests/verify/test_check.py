"""`check` must find faults, and tell them from drift and from LiteRT's own."""

from dataclasses import replace
from subprocess import CompletedProcess

import numpy as np
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from cases.detection import MODES, detect
from cases.weights import weights_of
from commands import as_json, run
from support import ours, tamper
from tflrun import Interpreter
from tflrun.compiler import copies, merging
from tflrun.kernels.expr import View, apply
from tflrun.opencl import discovery
from tflrun.opencl.device import Device
from tflrun.verify import check, diagnose, litert_process, spill
from tflrun.verify.compare import compare, scales
from tools.builder import Tensor, const


@pytest.mark.parametrize("spilled", [False, True])
def test_the_first_wrong_operator_is_named(spilled, monkeypatch):
    if spilled:  # as for a large model
        monkeypatch.setattr(spill, "_HELD_BYTES", 0)
        monkeypatch.setattr(diagnose, "_SEGMENT_BYTES", 5000)
    tamper(monkeypatch, "DEPTHWISE_CONV_2D", lambda result: result ^ 8)
    report = tflrun.check(CASES["inverted-residuals-uint8"].content, device="numpy")
    difference = report.first_difference
    assert not report and (difference.operator, difference.index) == ("DEPTHWISE_CONV_2D", 2)
    assert (difference.comparison.count, difference.comparison.worst) == (9 * 9 * 48, 8)


def test_a_graph_gives_the_same_tensors_in_segments_and_from_disk(monkeypatch):
    case = CASES["inverted-residuals-uint8"]
    session = Interpreter(model_content=case.content, device="numpy")._session
    run = check.record(session, None, case.feed, "").invocation
    whole = dict(diagnose._results(session.backend, run.graph, run.given))
    monkeypatch.setattr(spill, "_HELD_BYTES", 0)
    monkeypatch.setattr(spill, "_SMALL_BYTES", 0)
    monkeypatch.setattr(diagnose, "_SEGMENT_BYTES", 0)
    assert len(list(diagnose._segments(run.graph))) == len(run.graph.operators)
    np.testing.assert_equal(dict(diagnose._results(session.backend, run.graph, run.given)), whole)


@pytest.mark.parametrize(("offset", "passed", "drift"), [(0, True, False), (1000, True, True), (30000, False, False)])
def test_amplified_rounding_is_drift_up_to_a_limit(offset, passed, drift, monkeypatch):
    tamper(monkeypatch, "ADD", lambda result: result * np.float32(1 + 4e-6))
    r = Recipe(0)
    shift = const(offset, "float32")
    report = tflrun.check(r.finish(r.op("SUB", [r.op("ADD", [r.x("float32", (99,)), shift]), shift])), device="numpy")
    assert (report.passed, report.drift) == (passed, drift)
    assert report.passed or report.first_difference.operator == "SUB"


@pytest.mark.parametrize("followed", [False, True])
def test_where_litert_reads_outside_its_input_the_edge_is_expected(followed, backend):
    r = Recipe(0)
    y = r.op("RESIZE_BILINEAR", [r.x("int8", (1, 17, 17, 2)), const([17, 257])])
    content = r.finish(
        r.op("MAX_POOL_2D", [y], filter_height=1, filter_width=1, stride_h=1, stride_w=1) if followed else y
    )
    assert np.array_equal(ours(content, r.feed, backend)[0][:, :, -1], r.feed[0][:, :, -1])
    report = tflrun.check(content, r.feed, device=backend)
    assert report.passed and "LiteRT reads outside its input" in report.notes[0]


def test_a_fault_beside_litert_s_own_is_still_found(monkeypatch):
    tamper(monkeypatch, "RESIZE_BILINEAR", lambda result: result ^ 1)
    r = Recipe(0)
    assert not tflrun.check(
        r.finish(r.op("RESIZE_BILINEAR", [r.x("int8", (1, 17, 17, 2)), const([17, 257])])), device="numpy"
    )


def test_slots_without_a_detection_are_zero(backend):
    r = Recipe(0)
    content = r.finish(detect(r, "float32", **MODES["fast"] | {"anchors": 30, "nms_score_threshold": 0.9}))
    boxes, _, scores, (count,) = ours(content, r.feed, backend)
    assert 0 < count < 40 and not boxes[0, int(count) :].any() and not scores[0, int(count) :].any()
    assert tflrun.check(content, r.feed, device=backend)


def test_shapes_that_depend_on_data(backend):
    case = CASES["size-from-data-float32"]
    assert tflrun.check(case.content, case.feed, device=backend)


def test_an_abort_in_litert_is_an_error_here(backend):
    r = Recipe(0)
    content = r.finish(r.op("SOFTMAX", [r.x("int8", (1, 600), [5] * 600)], r.probabilities("int8"), beta=1.0))
    assert (ours(content, r.feed, backend)[0] == -128).all()
    with pytest.raises(tflrun.ModelError, match="LiteRT crashed"):
        tflrun.check(content, r.feed, device=backend)


@pytest.mark.parametrize(
    ("a", "b", "count"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], 0),
        ([np.nan, 1], [1, np.inf], 2),
        ([5e-8], [0.0], 0),
        ([1.00002, 0.1], [1, 0.100009], 1),
        ([2**62 + 1], [2**62], 1),
        ([3e38, 1.001, 2.5], [3e38, 1, 2.5], 1),
        ([3.00001e38, 1, 2.5], [3e38, 1, 2.5], 0),
        ([-1e9, -1e9, -1e9, 0.01], [-1e9, -1e9, -1e9, 0.0], 1),
        ([1e-6, 1, 2.5], [0, 1, 2.5], 0),
    ],
)
def test_comparison(a, b, count):
    assert compare(np.array(a), np.array(b, np.array(a).dtype), 1e-5).count == count


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38])
@pytest.mark.parametrize("covered", [0.01, 0.5, 0.99])
def test_a_mask_does_not_widen_the_bounds_of_the_scores_beside_it(mask, covered):
    random = np.random.default_rng(0)
    scores, hidden = random.normal(size=(2, 128, 128)).astype(np.float32), random.random((2, 128, 128)) < covered
    assert scales(scores + np.float32(mask) * hidden)[~hidden].max() <= np.abs(scores).max()


def test_a_fault_behind_an_attention_mask_is_found(monkeypatch):
    tamper(monkeypatch, "ADD", lambda result: result + np.float32(0.1))
    r = Recipe(0)
    mask = const(np.triu(np.full((16, 16), -1e9), -8), "float32")
    report = tflrun.check(r.finish(r.op("ADD", [r.op("TANH", [r.x("float32", (16, 16))]), mask])), device="numpy")
    assert not report and report.first_difference.operator == "ADD"


def dynamic_range_network():
    """A float convolution, and twelve dynamic-range ones with SiLU whose weights keep the signal's size."""
    r = Recipe(0)
    x = r.conv(r.x("float32", (1, 160, 160, 3)), 32, 3, 3, stride_h=2, stride_w=2)
    for _ in range(12):
        weights = weights_of(r, "int8", (32, 3, 3, 32), 288 / 6)
        y = r.op("CONV_2D", [x, weights, const(r.random.normal(0, 0.5, 32), "float32")], stride_h=1, stride_w=1)
        x = r.op("MUL", [y, r.logistic(y)])
    return r.finish(x)


def test_noise_within_litert_s_own_spread_passes(backend, monkeypatch):
    tamper(monkeypatch, "LOGISTIC", lambda result: result * np.float32(1 + 2e-6))  # on NumPy, noise for certain
    report = tflrun.check(dynamic_range_network(), device=backend)
    ((_, comparison),) = report.outputs
    assert report.passed and 0.01 < comparison.litert_spread < 0.2, report
    assert f"LiteRT's own kernel sets differ by {100 * comparison.litert_spread:.2g}%" in str(comparison)
    assert backend != "numpy" or (report.drift and comparison.litert_difference > 0.01)


def test_a_fault_smaller_than_litert_s_spread_fails_and_is_named(monkeypatch):
    tamper(monkeypatch, "LOGISTIC", lambda result: result * np.float32(1.0001))
    report = tflrun.check(dynamic_range_network(), device="numpy")
    ((_, comparison),) = report.outputs
    assert not report and (report.first_difference.operator, report.first_difference.index) == ("LOGISTIC", 2)
    assert comparison.litert_difference <= 2 * comparison.litert_spread


@pytest.mark.parametrize("in_place_too", [False, True])
def test_drift_does_not_excuse_a_fused_kernel_on_opencl(in_place_too, device, monkeypatch):
    def faulty(value, storage, x):
        right = isinstance(value, View) or (isinstance(x, View) and not in_place_too)
        return reading(value, storage, x if right else apply("x0 * 1.003f", x.dtype, x))

    reading = merging.reading
    monkeypatch.setattr(merging, "reading", faulty)
    monkeypatch.setattr(copies, "reading", faulty)
    r = Recipe(0)
    report = tflrun.check(r.finish(r.op("NEG", [r.op("ABS", [r.x("float32", (99,))])])), device=device)
    assert not report and report.first_difference.operator == "NEG" and "fused" in report.notes[0]


@pytest.mark.parametrize(("name", "error", "found"), [("ADD", 2e-6, None), ("ADD", 3e-3, 1), ("TANH", 3e-3, 8)])
def test_a_fused_kernel_may_flip_a_step_of_a_dynamic_range_layer(name, error, found, monkeypatch):
    """The first row of ADD lies on a tie, and the layers behind it amplify that step."""
    r, step = Recipe(0), 2**-7
    x = r.random.integers(-100, 100, (40, 32)) * step
    x[:, 0], x[0, 1] = 127 * step, 10.4999 * step
    y = r.op("ADD", [r.x("float32", x.shape, x), const(0, "float32")])
    for _ in range(4):
        y = r.op("TANH", [r.op("FULLY_CONNECTED", [y, weights_of(r, "int8", (32, 32), 2), None], Tensor())])
    session = Interpreter(model_content=r.finish(y), device="numpy")._session
    run, results = check.record(session, None, r.feed, "").invocation, diagnose._results

    def as_if_fused(backend, graph, given, wanted=()):
        with monkeypatch.context() as patch:
            tamper(patch, name, lambda result: result + np.float32(error if wanted else 0))
            return results(backend, graph, given, wanted)

    unfused = results(session.backend, run.graph, run.given)
    outputs = as_if_fused(session.backend, run.graph, run.given, run.graph.outputs)
    run = replace(run, outputs=outputs, fused={op.output.index for op in run.graph.operators if op.index != 1})
    monkeypatch.setattr(diagnose, "_results", as_if_fused)
    difference = diagnose._wrong_fusion(run, session.backend, {**run.given, **unfused}, unfused)
    assert not compare(*outputs.values(), unfused[run.graph.outputs[0]], 1e-3).passed
    assert (difference and difference.index) == found


def judged(content, feed, change, **options):
    """The verdict on outputs that have gone wrong somewhere outside the operators."""
    session = Interpreter(model_content=content, **options)._session
    _, call, invocation = check.record(session, None, feed, "")
    invocation = replace(invocation, outputs={index: change(x) for index, x in invocation.outputs.items()})
    return diagnose.judge(invocation, session.backend, litert_process.tensors(content, [call], "BUILTIN_REF")[0])


def test_drift_does_not_excuse_what_no_kernel_explains(backend):
    r = Recipe(0)
    content = r.finish(r.op("NEG", [r.op("ABS", [r.x("float32", (99,))])]))
    verdict = judged(content, r.feed, lambda x: x * np.float32(1.003), device=backend)
    assert not verdict.passed and not verdict.amplified


@pytest.mark.parametrize(("factors", "amplified"), [(1, True), (60, False)])
def test_only_mere_rounding_counts_as_amplified(factors, amplified, monkeypatch):
    tamper(monkeypatch, "NEG", lambda result: result * np.float32(1 + 4e-6))
    r = Recipe(0)
    x = r.x("float32", (3,), [0.999999, -0.999999, 0.5])
    for _ in range(factors):
        x = r.op("NEG", [x])
    verdict = judged(r.finish(r.op("FLOOR", [x])), r.feed, np.copy, device="numpy")
    assert not verdict.passed and verdict.amplified == amplified


def test_a_comparison_with_our_own_formula_says_so(tmp_path):
    r = Recipe(0)
    y = r.op("LOCAL_RESPONSE_NORMALIZATION", [r.x("float32", (1, 2, 2, 8))], radius=2, bias=1.0, alpha=0.5, beta=0.5)
    (path := tmp_path / "model.tflite").write_bytes(r.finish(r.op("NEG", [y])))
    lines = run("check", path, "--device", "numpy").stdout.splitlines()
    assert "% from LiteRT; against tflrun's own formula: equal" in lines[0]
    assert lines[-1].startswith("PASS") and "against tflrun's own formulas" in lines[-1]
    (output,) = as_json("check", path, "--device", "numpy")["outputs"]
    assert output["against_formula"] and output["litert_difference"] > 0.01


@pytest.mark.parametrize("faulty", [False, True])
def test_sums_that_overflow_after_a_known_bug_count_only_in_the_whole(faulty, monkeypatch):
    r = Recipe(0)
    x = r.x("float32", (1, 1, 1, 8), [1] * 8)
    y = r.op("LOCAL_RESPONSE_NORMALIZATION", [x], radius=2, bias=1.0, alpha=0.5, beta=0.5)
    large = r.op("MUL", [y, const(1e30, "float32")])
    content = r.finish(r.op("FULLY_CONNECTED", [large, const([[1e20, -1e20] * 4], "float32"), None]))
    if faulty:
        tamper(monkeypatch, "MUL", lambda result: result * 2)
    report = tflrun.check(content, r.feed, device="numpy")
    assert any("overflow in LiteRT" in note for note in report.notes)
    assert report.first_difference.operator == "MUL" if faulty else report.passed


def test_numpy_does_not_stand_in_for_an_unusable_device(device, monkeypatch):
    monkeypatch.delenv("TFLRUN_DEVICE", raising=False)
    monkeypatch.setattr(Device, "problem", "error: use of undeclared identifier")
    assert "undeclared identifier" in run("check", "models/demo.tflite", status=3).stderr
    monkeypatch.setattr(discovery, "devices", tuple)
    assert "PASS: demo.tflite on numpy" in run("check", "models/demo.tflite").stdout


@pytest.mark.parametrize(("status", "shown"), [(0xC0000005, "0xc0000005"), (3, "0x3"), (-6, "signal 6")])
def test_a_crash_is_known_by_its_status_on_windows_too(status, shown, monkeypatch):
    monkeypatch.setattr(
        litert_process.subprocess, "run", lambda command, **_: CompletedProcess(command, status, "", "")
    )
    with pytest.raises(litert_process.CrashError, match=shown):
        tflrun.check(CASES["MEAN-float32"].content, device="numpy")


def test_a_rounding_that_flips_a_quantised_step_is_drift(monkeypatch):
    tamper(monkeypatch, "MUL", lambda result: result * np.float32(1 + 4e-6))
    r = Recipe(0)
    y = r.op("QUANTIZE", [r.op("MUL", [r.x("float32", (99_999,)), const(255, "float32")])], Tensor("uint8", (), 1.0))
    report = tflrun.check(r.finish(y), device="numpy")
    assert report.passed and report.drift and report.outputs[0][1].worst == 1


@pytest.mark.parametrize("faulty", [False, True])
def test_litert_s_long_float_sums_are_a_known_bug(faulty, device, monkeypatch):
    r = Recipe(0)
    content = r.finish(r.op("MEAN", [r.x("float32", (1, 300, 300, 1), [0.3] * 90_000), const([1, 2])]))
    if faulty:
        tamper(monkeypatch, "MEAN", lambda result: result * np.float32(1.0001))
    report = tflrun.check(content, r.feed, device=device)
    assert report.passed != faulty and "sums of 90000 terms" in report.notes[0]


def test_classes_with_equal_scores_may_come_in_any_order(backend):
    r = Recipe(1)
    content = r.finish(detect(r, "uint8", 400, 90, max_detections=10, max_classes_per_detection=3))
    report = tflrun.check(content, r.feed, device=backend)
    assert report.passed and "equal scores" in report.notes[0]


def long_pool(r):
    options = {"filter_height": 300, "filter_width": 300, "stride_h": 1, "stride_w": 1, "padding": "VALID"}
    return r.op("AVERAGE_POOL_2D", [r.x("float32", (1, 300, 300, 1), [0.3] * 90_000)], **options)


def tied_boxes(r):
    boxes, scores, threshold = r.x("float32", (6, 4)), r.x("float32", (6,), [0.5] * 6), const(0.1, "float32")
    return r.op("NON_MAX_SUPPRESSION_V4", [boxes, scores, const(4), threshold, threshold], [Tensor("int32")] * 2)


KNOWN_BUGS = {
    "a shift by": lambda r: r.op("STABLEHLO_SHIFT_LEFT", [r.x("int32", (9,)), r.x("int32", (9,))]),
    "a scale of 1": lambda r: r.op("LESS", [r.given(Tensor("int8", (9,), 2.0, 0)) for _ in range(2)], Tensor("bool")),
    "a power beyond": lambda r: r.op("POW", [r.x("int32", (2,), [2, 900]), const([3, 9])]),
    "without a seed": lambda r: r.op("NEG", [r.op("RANDOM_UNIFORM", [const([8])], Tensor())]),
    "sums of 90000": long_pool,
    "sums of 80000": lambda r: r.op("CUMSUM", [r.x("float32", (80_000,), [0.3] * 80_000), const(-1)]),
    "equal scores": tied_boxes,
}


@pytest.mark.parametrize("reason", KNOWN_BUGS)
def test_a_known_litert_bug_is_named_and_passes(reason):
    r = Recipe(0)
    report = tflrun.check(r.finish(KNOWN_BUGS[reason](r)), r.feed, device="numpy")
    assert report.passed and reason in report.notes[0], report


@pytest.mark.parametrize("held", [0, 1 << 20])
def test_a_spill_gives_back_arrays_and_numbers_without_axes(held, monkeypatch):
    monkeypatch.setattr(spill, "_HELD_BYTES", held)
    kept, given = spill.Spill(), dict(enumerate([np.int32(7), np.array(0.5), np.arange(6000).reshape(3, -1).T]))
    kept.update(given)
    assert all(kept[i].dtype == x.dtype and np.array_equal(kept[i], x) for i, x in given.items())
