from dataclasses import replace

from flatbuffers import flexbuffers

from cases.base import variants
from tools.builder import Tensor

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
