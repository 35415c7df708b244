"""Known LiteRT bugs and undefined results in operators without weights."""

import math

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator
from tflrun.ops import quantized as q
from tflrun.ops import random, reference
from tflrun.ops.detection import postprocess
from tflrun.ops.spatial import parameters
from tflrun.verify.litert_bugs.base import Arrays, KnownBug


def coarse_comparison(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    rescaled = (q.is_scaled if op.name in ("EQUAL", "NOT_EQUAL") else q.is_byte)(op.inputs[0])
    if not rescaled or max(x.scale for x in op.inputs) < 1:
        return None
    return KnownBug("at a scale of 1 or more, LiteRT's shift is undefined")


def shift_out_of_range(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug:
    beyond = (inputs[1] < 0) | (inputs[1] >= 8 * inputs[1].itemsize)
    return KnownBug("a shift by less than 0 or all bits is undefined in LiteRT", [beyond])


def overflowing_power(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    if results[0].dtype.kind == "f":
        return None
    beyond = np.abs(np.power(inputs[0], inputs[1], dtype=np.float64)) > fixed_point.INT32_MAX
    return KnownBug("a power beyond int32 is undefined in LiteRT", [beyond])


def empty_product(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    x = op.inputs[0]
    unwritten = q.is_narrow(x) and x.quantization is not None and not x.size
    return KnownBug("LiteRT leaves a quantised product of nothing unwritten") if unwritten else None


def rows_with_nan(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    x, axis = inputs[0], inputs[1].item() % inputs[0].ndim
    if x.shape[axis] < 4 or math.prod(x.shape[axis + 1 :]) > 1:
        return None
    return KnownBug("in a row with a NaN, LiteRT's vector code can miss the extreme", [np.isnan(x).any(axis)])


def unseeded(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    seeded = random.given_seeds(op).any()
    return None if seeded else KnownBug("without a seed, the numbers differ from process to process")


def short_window(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug:
    channels = results[0].shape[-1]
    reaches = np.arange(channels) + op.options.get("radius", 0) < channels
    return KnownBug("LiteRT's reference kernel leaves out the window's last channel", [reaches])


def resize_overrun(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    if results[0].dtype.kind != "i":
        return None
    down, across = (axis.overruns() for axis in parameters.samplings_of(op))
    reason = "LiteRT reads outside its input at the bottom or right edge, where tflrun reads the edge"
    return KnownBug(reason, [(down[:, None] | across)[:, :, None]])


def one_column(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    return None if inputs[1][1] > 1 else KnownBug("LiteRT's transform needs a width of at least 2")


def pooling_indices(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug:
    return KnownBug("XNNPACK numbers the places in its own way, and tflrun as MediaPipe does", [False, True])


def tied_boxes(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug | None:
    """From the first tie on, the picks and their scores are undefined, and so is their count."""
    scores, picks = inputs[1], results[0][: results[-1].item()]
    values, counts = np.unique(scores, return_counts=True)
    tied = np.flatnonzero(np.isin(scores[picks], values[counts > 1]))
    if not len(tied):
        return None
    later = np.arange(results[0].size) >= tied[0]
    return KnownBug("LiteRT picks among boxes with equal scores arbitrarily", [*[later] * (len(results) - 1), True])


def detections(op: Operator, inputs: Arrays, results: Arrays) -> KnownBug:
    options = postprocess.options_of(op)
    row, column = np.divmod(np.arange(options.slots)[None], options.categories)
    if options.regular:
        unwritten = row * options.categories + column >= options.detections
    else:
        unwritten = (row >= results[3][0]) | (column >= options.classes)
    tied = np.zeros_like(unwritten)
    if options.categories > 1 and not options.regular:
        # A class is tied if its score recurs among its box's slots, or if it changes when the classes are reversed.
        boxes, scores, anchors = inputs
        flipped = np.concatenate([scores[..., : -options.classes], scores[..., ::-1][..., : options.classes]], axis=2)
        forward, backward = (reference.evaluate(op, [boxes, x, anchors]) for x in (scores, flipped))
        own = forward[2].reshape(-1, options.categories, 1)
        recurs = ((own == own.swapaxes(1, 2)).sum(axis=2) > 1).reshape(1, -1)
        tied = ~unwritten & (recurs | (forward[1] != options.classes - 1 - backward[1]))
    reasons = ["LiteRT leaves the slots without a detection unwritten"] * bool(unwritten.any())
    reasons += ["LiteRT orders the classes of a box with equal scores arbitrarily"] * bool(tied.any())
    return KnownBug(", and ".join(reasons), [unwritten[:, :, None], unwritten | tied, unwritten, False])
