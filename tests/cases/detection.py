from dataclasses import replace

import numpy as np
from flatbuffers import flexbuffers

from cases.base import case, variants
from tools.builder import Tensor, const

MODES = {
    "fast-few": {"anchors": 6, "classes": 2, "max_detections": 3},
    "regular-few": {
        "anchors": 6,
        "classes": 2,
        "max_detections": 3,
        "use_regular_nms": True,
        "detections_per_class": 1,
    },
    "fast": {"anchors": 1500, "classes": 5, "max_detections": 40, "nms_iou_threshold": 0.2},
    "regular": {
        "anchors": 700,
        "classes": 4,
        "max_detections": 25,
        "use_regular_nms": True,
        "detections_per_class": 9,
        "background": 0,
    },
    "regular-unfilled": {
        "anchors": 20,
        "classes": 3,
        "max_detections": 30,
        "use_regular_nms": True,
        "nms_score_threshold": 0.8,
    },
}


def detect(r, dtype, anchors, classes, background=1, **options):
    boxes = r.given(r.spec(dtype, (1, anchors, 4), 0.03))
    scores, priors = (
        r.random.random((1, anchors, classes + background)),
        r.random.uniform([0, 0, 0.1, 0.1], [1, 1, 0.4, 0.4], (anchors, 4)),
    )
    unit = Tensor(dtype) if dtype == "float32" else Tensor(dtype, (), 1 / 256)
    scores, priors = ((x if dtype == "float32" else x * 256).astype(dtype) for x in (scores, priors))
    inputs = [boxes, r.given(unit.like(shape=scores.shape), scores), replace(unit, shape=priors.shape, data=priors)]
    defaults = {
        "max_classes_per_detection": 1,
        "nms_score_threshold": 0.05,
        "nms_iou_threshold": 0.5,
        "num_classes": classes,
    }
    options = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0, **defaults, **options}
    return r.op("TFLite_Detection_PostProcess", inputs, [Tensor()] * 4, custom=flexbuffers.Dumps(options))


variants("TFLite_Detection_PostProcess", ("float32", "uint8"), MODES, core=("uint8",))(detect)
variants(
    "TFLite_Detection_PostProcess",
    ("float32",),
    {"two-classes-each": {**MODES["fast"], "max_classes_per_detection": 2}},
)(detect)


def suppress(r, boxes, scores, wanted, *settings):
    """V5 if `settings` has a sigma after the limits of overlap and score."""
    inputs = [r.x("float32", np.shape(x), x) for x in (boxes, scores)]
    inputs += [const(wanted), *(r.parameter(number, "float32") for number in settings)]
    outputs = [Tensor("int32"), *[Tensor()] * (len(settings) - 2), Tensor("int32")]
    return r.op(f"NON_MAX_SUPPRESSION_V{len(settings) + 2}", inputs, outputs)


def scene(r, count, low=0):
    """Boxes with their corners in any order, and distinct scores from `low` up."""
    centres, halves = r.random.random((count, 2)), r.random.uniform(0.05, 0.2, (count, 2))
    halves *= r.random.choice([-1, 1], halves.shape)
    return np.hstack([centres - halves, centres + halves]), low + r.random.permutation(count) / count


SUPPRESSIONS = {
    "V4": {"count": 700, "wanted": 300, "settings": (0.3, 0.1)},
    "V4-detector": {"count": 20_000, "wanted": 100, "settings": (0.2, 0.01)},
    "V5-hard": {"count": 40, "wanted": 50, "settings": (0.4, -np.inf, 0)},
    "V5-soft-below-zero": {"count": 60, "wanted": 60, "settings": (0.6, -0.4, 0.5), "low": -0.5},
}


@variants("NON_MAX_SUPPRESSION", ("float32",), SUPPRESSIONS)
def _(r, dtype, count, wanted, settings, low=0):
    return suppress(r, *scene(r, count, low), wanted, *settings)


@case("NON_MAX_SUPPRESSION-V5-soft", ("float32",), core=("float32",))
def _(r, dtype):
    return suppress(r, *scene(r, 900), 80, 0.8, 0.2, 0.25)


@case("NON_MAX_SUPPRESSION-edges", ("float32",))
def _(r, dtype):
    boxes, scores = [[0, 0, 1, 1], [0, 0.5, 1, 1], [1, 1, 1, 1], [2, 2, 3, 3]], [0.9, 0.8, 0.5, np.nan]
    table = [(0.5, 0, 0), (0.51, 0.5, 0), (1.5, 0, 2), (0, 0, 0), (0.5, 1, 0)]
    results = [y for settings in table for y in suppress(r, boxes, scores, 5, *settings)]
    return results + suppress(r, boxes, scores, 0, 0.5, 0) + suppress(r, np.zeros((0, 4)), [], 2, 0.5, 0)
