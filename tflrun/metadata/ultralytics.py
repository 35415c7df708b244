"""What Ultralytics' exporters pack with a model: a dictionary of its task, its class names and its kind of head."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tflrun.errors import InputError, Invalid, require
from tflrun.metadata import labels

_FILES = ("metadata.json", "TFLITE_ULTRALYTICS_METADATA.json", "temp_meta.txt", "meta.txt")  # the newest first


@dataclass(frozen=True)
class Export:
    names: list[str]
    task: str | None  # detect, segment, pose, obb, classify and others; YOLOv5 names none
    head: str | None  # the class of its last layer
    suppressed: bool  # whether its boxes are final: the head is end to end, or the export has NMS built in
    keypoints: tuple[int, int] | None  # how many, and whether each has 2 numbers or 3
    keypoint_names: Mapping[int, list[str]]  # by class


def parse(files: Mapping[str, bytes]) -> Export | None:
    """From a model's packed files. Raises `Invalid` if the dictionary is damaged."""
    name = next((name for name in _FILES if b"names" in files.get(name, b"")), None)
    if name is None:
        return None
    try:
        facts = _dictionary(files[name].decode("utf-8-sig"))
        if "names" not in facts or not facts.keys() & {"stride", "task", "imgsz"}:
            return None
        keypoints = (int(shape[0]), int(shape[1])) if (shape := facts.get("kpt_shape")) else None
        require(not keypoints or (keypoints[0] > 0 and keypoints[1] in (2, 3)), f"kpt_shape is {shape}")
        return Export(
            labels.parse(json.dumps(facts["names"]).encode(), name),
            facts.get("task") and str(facts["task"]),
            facts.get("head"),
            bool(facts.get("end2end") or facts.get("nms") or (facts.get("args") or {}).get("nms")),
            keypoints,
            {int(index): [*map(str, names)] for index, names in (facts.get("kpt_names") or {}).items()},
        )
    except (InputError, ValueError, TypeError, SyntaxError, LookupError, AttributeError, RecursionError) as error:
        raise Invalid(f"{name}: {error}") from None


def _dictionary(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text.strip())  # the older exporters wrote Python's `str` of it
