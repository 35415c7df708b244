"""Reads a model's TFLITE_METADATA flatbuffer into plain data."""

import math
import struct
from typing import Any

import numpy as np
from flatbuffers import number_types, table

from tflrun.errors import Invalid, require

# The fields of each table in metadata_schema.fbs, in order, up to the last that is read. The accessors that are
# generated from it ship only with tflite-support and MediaPipe, which are too heavy to depend on.
_FIELDS = {
    "ModelMetadata": "name description version subgraph_metadata author license associated_files",
    "SubGraphMetadata": "name description input_tensor_metadata output_tensor_metadata associated_files",
    "TensorMetadata": "name description dimension_names content process_units stats associated_files",
    "AssociatedFile": "name description type locale",
    "Content": "content_properties_type content_properties",
    "ImageProperties": "color_space default_size",
    "ImageSize": "width height",
    "BoundingBoxProperties": "index type coordinate_type",
    "AudioProperties": "sample_rate channels",
    "ProcessUnit": "options_type options",
    "NormalizationOptions": "mean std",
    "ScoreCalibrationOptions": "score_transformation default_score",
    "ScoreThresholdingOptions": "global_score_threshold",
}
_CONTENTS = {1: "feature", 2: "image", 3: "boxes", 4: "audio"}
_PROPERTIES = {"image": "ImageProperties", "boxes": "BoundingBoxProperties", "audio": "AudioProperties"}
_OPTIONS = {1: "NormalizationOptions", 2: "ScoreCalibrationOptions", 3: "ScoreThresholdingOptions"}
_FILE_KINDS = {1: "description", 2: "axis labels", 3: "value labels", 4: "score calibration", 5: "vocabulary"}
_BOX_KINDS = {1: "corners", 2: "corner and size", 3: "centre and size"}
_TRANSFORMS = {0: "identity", 1: "log", 2: "inverse logistic"}


class _Table:
    """A flatbuffer table of one of the kinds in `_FIELDS`.

    Tables can share their parts, so a small file could spell a huge tree: all reading draws on one `budget`.
    """

    def __init__(self, kind: str, content: bytes, reference: int, budget: list[int]) -> None:
        self.kind, self._table, self._budget = kind, table.Table(content, reference), budget
        self._table.Pos = self._table.Indirect(reference)
        self._spend(4)

    def _spend(self, size: int) -> None:
        self._budget[0] -= size
        require(self._budget[0] >= 0, "it describes more than it holds")

    def _slot(self, field: str) -> int:
        return 4 + 2 * _FIELDS[self.kind].split().index(field)

    def number(self, field: str, dtype: str = "Uint8") -> Any:
        return self._table.GetSlot(self._slot(field), 0, getattr(number_types, f"{dtype}Flags"))

    def vector(self, field: str, dtype: str) -> np.ndarray:
        if not (offset := self._table.Offset(self._slot(field))):
            return np.zeros(0, np.uint8)
        self._spend(self._table.VectorLen(offset))
        return self._table.GetVectorAsNumpy(getattr(number_types, f"{dtype}Flags"), offset)

    def text(self, field: str) -> str:
        return self.vector(field, "Uint8").tobytes().decode(errors="replace")

    def child(self, field: str, kind: str) -> "_Table | None":
        offset = self._table.Offset(self._slot(field))
        return _Table(kind, self._table.Bytes, self._table.Pos + offset, self._budget) if offset else None

    def children(self, field: str, kind: str) -> list["_Table"]:
        if not (offset := self._table.Offset(self._slot(field))):
            return []
        start, count = self._table.Vector(offset), self._table.VectorLen(offset)
        return [_Table(kind, self._table.Bytes, start + 4 * i, self._budget) for i in range(count)]


def parse(content: bytes, graph: int = 0) -> dict[str, Any]:
    """Plain data, with `inputs` and `outputs` in the order of that graph's. Raises `Invalid` if it is damaged."""
    require(content[4:8] == b"M001", "it lacks the identifier M001")
    try:
        root = _Table("ModelMetadata", content, 0, [4 * len(content)])
        graphs = root.children("subgraph_metadata", "SubGraphMetadata")[graph : graph + 1]
        return {
            **{field: root.text(field) for field in ("name", "description", "version", "author", "license")},
            "inputs": [_tensor(x) for own in graphs for x in own.children("input_tensor_metadata", "TensorMetadata")],
            "outputs": [_tensor(x) for own in graphs for x in own.children("output_tensor_metadata", "TensorMetadata")],
            "files": [file for owner in (root, *graphs) for file in _files(owner)],
        }
    except (struct.error, TypeError, ValueError):
        raise Invalid("an offset in it points outside it") from None


def _files(owner: _Table) -> list[dict[str, str]]:
    return [
        {"name": x.text("name"), "kind": _FILE_KINDS.get(x.number("type"), "other"), "locale": x.text("locale")}
        for x in owner.children("associated_files", "AssociatedFile")
    ]


def _tensor(tensor: _Table) -> dict[str, Any]:
    facts = {"name": tensor.text("name"), "description": tensor.text("description"), "files": _files(tensor)}
    if content := tensor.child("content", "Content"):
        kind = _CONTENTS.get(content.number("content_properties_type"), "other")
        if properties := content.child("content_properties", _PROPERTIES.get(kind, "")):
            facts |= {"content": kind} | _properties(properties)
    for unit in tensor.children("process_units", "ProcessUnit"):
        if options := unit.child("options", _OPTIONS.get(unit.number("options_type"), "")):
            facts |= _options(options)
    return facts


def _properties(own: _Table) -> dict[str, Any]:
    if own.kind == "ImageProperties" and (size := own.child("default_size", "ImageSize")):
        return {"size": [size.number("width", "Uint32"), size.number("height", "Uint32")]}
    if own.kind == "BoundingBoxProperties":
        order, form = own.vector("index", "Uint32").tolist() or [0, 1, 2, 3], own.number("type")
        require(sorted(order) == [0, 1, 2, 3], "the order of a box is no permutation of 0 to 3")
        return {
            "order": order,
            "form": _BOX_KINDS.get(form, "corners"),
            "in_pixels": own.number("coordinate_type") == 1,
        }
    if own.kind == "AudioProperties":
        return {field: own.number(field, "Uint32") for field in ("sample_rate", "channels")}
    return {}


def _options(own: _Table) -> dict[str, Any]:
    if own.kind == "NormalizationOptions":
        return {field: own.vector(field, "Float32").tolist() for field in ("mean", "std")}
    if own.kind == "ScoreCalibrationOptions":
        transform = _TRANSFORMS.get(own.number("score_transformation"), "other")
        return {"calibration": {"transform": transform, "default_score": own.number("default_score", "Float32")}}
    if own.kind == "ScoreThresholdingOptions" and math.isfinite(x := own.number("global_score_threshold", "Float32")):
        return {"threshold": x}
    return {}
