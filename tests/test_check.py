"""`check` must find faults, and tell them from drift and from LiteRT's own."""

from dataclasses import replace

import numpy as np
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from cases.detection import MODES, detect
from support import ours
from tflrun.compare import compare
from tflrun.ops import REGISTRY
from tools.builder import Tensor, const


def tamper(monkeypatch, name, change):
    definition = REGISTRY[name]
    monkeypatch.setitem(
        REGISTRY, name, replace(definition, reference=lambda *inputs: change(definition.reference(*inputs)))
    )


def test_the_first_wrong_operator_is_named(monkeypatch):
    tamper(monkeypatch, "DEPTHWISE_CONV_2D", lambda result: result ^ 8)
    report = tflrun.check(CASES["inverted-residuals-uint8"].content, device="numpy")
    difference = report.first_difference
    assert not report and (difference.operator, difference.index) == ("DEPTHWISE_CONV_2D", 2)
    assert (difference.comparison.count, difference.comparison.worst) == (9 * 9 * 48, 8)


@pytest.mark.parametrize(("offset", "passed", "drift"), [(0, True, False), (1000, True, True), (30000, False, False)])
def test_amplified_rounding_is_drift_up_to_a_limit(offset, passed, drift, monkeypatch):
    tamper(monkeypatch, "ADD", lambda result: result * np.float32(1 + 4e-6))
    r = Recipe(0)
    shift = const(offset, "float32")
    report = tflrun.check(r.finish(r.op("SUB", [r.op("ADD", [r.x("float32", (99,)), shift]), shift])), device="numpy")
    assert (report.passed, report.drift) == (passed, drift)
    assert report.passed or report.first_difference.operator == "SUB"


@pytest.mark.parametrize("followed", [False, True])
def test_where_litert_reads_outside_its_input_the_edge_is_the_standard(followed, backend):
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
    ],
)
def test_comparison(a, b, count):
    assert compare(np.array(a), np.array(b, np.array(a).dtype), 1e-5).count == count


def test_a_rounding_that_flips_a_quantised_step_is_drift(monkeypatch):
    tamper(monkeypatch, "MUL", lambda result: result * np.float32(1 + 4e-6))
    r = Recipe(0)
    y = r.op("QUANTIZE", [r.op("MUL", [r.x("float32", (99_999,)), const(255, "float32")])], Tensor("uint8", (), 1.0))
    report = tflrun.check(r.finish(y), device="numpy")
    assert report.passed and report.drift and report.outputs[0][1].worst == 1


@pytest.mark.parametrize("faulty", [False, True])
def test_litert_s_long_float_sums_are_no_standard(faulty, device, monkeypatch):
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
