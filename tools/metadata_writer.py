"""Adds TFLITE_METADATA and an archive of files to a model from `tools.builder`."""

import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tools.builder import pack

AXIS_LABELS, VALUE_LABELS, SCORE_CALIBRATION = 2, 3, 4


def _write(builder, value):
    """A dict is a table by field number, and a NumPy scalar one of its inline fields."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_write(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    offsets = {number: _write(builder, item) for number, item in value.items() if not isinstance(item, np.generic)}
    builder.StartObject(max(value, default=-1) + 1)
    for number, item in value.items():
        if number in offsets:
            builder.PrependUOffsetTRelativeSlot(number, offsets[number], 0)
        else:
            getattr(builder, f"Prepend{item.dtype.name.capitalize()}Slot")(number, item.item(), 0)
    return builder.EndObject()


def tensor(
    name="",
    mean=None,
    std=None,
    labels=None,
    kind=AXIS_LABELS,
    boxes=None,
    audio=None,
    threshold=None,
    calibration=None,
):
    """`boxes` is (order, type, coordinate type) with the schema's numbers, and `audio` is (sample rate, channels).

    `calibration` is (file name, transform, default score).
    """
    table = {0: name, 4: []}
    if mean is not None:
        table[3] = {0: np.uint8(2), 1: {0: np.uint8(1)}}
        table[4].append({0: np.uint8(1), 1: {0: np.float32(np.ravel(mean)), 1: np.float32(np.ravel(std))}})
    if threshold is not None:
        table[4].append({0: np.uint8(3), 1: {0: np.float32(threshold)}})
    if boxes:
        table[3] = {0: np.uint8(3), 1: {0: np.uint32(boxes[0]), 1: np.uint8(boxes[1]), 2: np.uint8(boxes[2])}}
    if audio:
        table[3] = {0: np.uint8(4), 1: {0: np.uint32(audio[0]), 1: np.uint32(audio[1])}}
    if labels:
        table[6] = [{0: labels, 2: np.uint8(kind)}]
    if calibration:
        table[4].append({0: np.uint8(2), 1: {0: np.uint8(calibration[1]), 1: np.float32(calibration[2])}})
        table.setdefault(6, []).append({0: calibration[0], 2: np.uint8(SCORE_CALIBRATION)})
    return table


def described(model, inputs, outputs, files=None, name=""):
    """The bytes of `model`, which comes from `Builder.model`, with a `tensor` for each input and output."""
    builder = flatbuffers.Builder(1024)
    builder.Finish(_write(builder, {0: name, 3: [{2: inputs, 3: outputs}]}), b"M001")
    buffer, entry = schema.BufferT(), schema.MetadataT()
    buffer.data, entry.name, entry.buffer = (
        np.frombuffer(builder.Output(), np.uint8),
        "TFLITE_METADATA",
        len(model.buffers),
    )
    model.buffers, model.metadata = [*model.buffers, buffer], [entry]
    content = io.BytesIO(pack(model))
    with zipfile.ZipFile(content, "a") as archive:
        for file_name, text in (files or {}).items():
            archive.writestr(zipfile.ZipInfo(file_name), text, zipfile.ZIP_DEFLATED)
    return content.getvalue()
