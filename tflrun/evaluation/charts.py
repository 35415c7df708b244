"""An evaluation as one picture: each model's confusion matrix, and a chart of the layers' signal-to-noise ratios."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tflrun.evaluation.noise import EXACT
from tflrun.tasks.drawing import ascii_name

Row = Mapping[str, Any]  # an entry of a report's `classes` or `layers`

_ZOOM = 2  # Pillow does not smooth lines, so the picture is drawn larger and then reduced
_MOST_CLASSES = 30
_MARGIN, _TITLE, _TEXT = 24, 17, 13
_INK, _GREY, _GRID = (30, 30, 30), (110, 110, 110), (225, 225, 225)
_BLUE, _PALE, _RED = (20, 85, 165), (165, 198, 232), (200, 55, 35)


class _Panel:
    """A picture to draw on, in the pixels of the result."""

    def __init__(self, width: float, height: float, title: str, subtitle: str) -> None:
        width = max(width, 2 * _MARGIN + max(_width(title, _TITLE), _width(subtitle)))
        self.picture = Image.new("RGB", (math.ceil(width) * _ZOOM, math.ceil(height) * _ZOOM), "white")
        self._pen = ImageDraw.Draw(self.picture)
        self.text(_MARGIN, _MARGIN + 4, title, size=_TITLE)
        self.text(_MARGIN, _MARGIN + 26, subtitle, ink=_GREY)

    def text(self, x: float, y: float, text: str, anchor: str = "lm", ink: Any = _INK, size: int = _TEXT) -> None:
        self._pen.text((x * _ZOOM, y * _ZOOM), text, ink, _font(size), anchor)

    def upright(self, x: float, y: float, text: str, ink: Any = _INK) -> None:
        """Text that reads upwards, and ends at this point."""
        mask = Image.new("L", (math.ceil(_width(text) * _ZOOM) + 1, 18 * _ZOOM))
        ImageDraw.Draw(mask).text((0, mask.height / 2), text, 255, _font(_TEXT), "lm")
        self.picture.paste(ink, (round((x - 9) * _ZOOM), round(y * _ZOOM)), mask.rotate(90, expand=True))

    def box(self, left: float, top: float, right: float, bottom: float, ink: Any) -> None:
        self._pen.rectangle([x * _ZOOM for x in (left, top, right, bottom)], ink)

    def line(self, points: Sequence[tuple[float, float]], ink: Any, width: int = 1) -> None:
        self._pen.line([(x * _ZOOM, y * _ZOOM) for x, y in points], ink, width * _ZOOM, "curve")


def draw(report: Mapping[str, Any]) -> Image.Image | None:
    """None if the report has neither classes nor layers."""
    sides = [side for side in (report, report.get("against")) if side and side["classes"]]
    shown = _most_confused(sides[0]["classes"]) if sides else []
    matrices = [_confusion(side, shown) for side in sides]
    width, top = sum(x.width for x in matrices), max((x.height for x in matrices), default=0)
    charts = [_layers(report, max(width // _ZOOM, 1000))] if report.get("layers") else []
    if not matrices and not charts:
        return None
    size = max([width, *(x.width for x in charts)]), top + sum(x.height for x in charts)
    picture, left = Image.new("RGB", size, "white"), 0
    for matrix in matrices:
        picture.paste(matrix, (left, 0))
        left += matrix.width
    for chart in charts:
        picture.paste(chart, (0, top))
    return picture.reduce(_ZOOM)


def layer_title(layer: Row) -> str:
    return layer["operator"] if layer["index"] is None else f"{layer['operator']} #{layer['index']}"


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size * _ZOOM)


def _width(text: str, size: int = _TEXT) -> float:
    return _font(size).getlength(text) / _ZOOM


def _file_name(path: str) -> str:
    return PurePath(path).name.encode("ascii", "replace").decode()


def _most_confused(classes: Sequence[Row]) -> list[str]:
    """The names of all classes, or of as many as can be read: both sides of the most frequent mistakes."""
    names = dict.fromkeys(row["name"] for row in classes)
    mistakes = [
        (n, row["name"], other) for row in classes for other, n in row["answers"].items() if other != row["name"]
    ]
    ranked = (name for _, *both in sorted(mistakes, key=lambda x: -x[0]) for name in both if name in names)
    chosen = list(dict.fromkeys([*ranked, *names]))[:_MOST_CLASSES]
    return [name for name in names if name in chosen]


def _confusion(side: Row, shown: Sequence[str]) -> Image.Image:
    rows = sorted((row for row in side["classes"] if row["name"] in shown), key=lambda row: shown.index(row["name"]))
    counts = np.array([[row["answers"].get(name, 0) for name in shown] for row in rows])
    names = [ascii_name({"label": row["name"], "index": row["index"]}) for row in rows]
    if (rest := np.array([row["count"] for row in rows]) - counts.sum(axis=1)).any():
        counts, names = np.column_stack([counts, rest]), [*names, "any other"]
    cell, room = max(min(400 // len(names), 64), 24, _width(str(counts.max())) + 8), max(map(_width, names))
    left, top = _MARGIN + 30 + room, _MARGIN + 48
    right, bottom = left + cell * len(names), top + cell * len(rows)
    subtitle = f"accuracy {side['accuracy']:.1%}"
    if len(rows) < len(side["classes"]):
        subtitle += f"; the {len(rows)} most confused of {len(side['classes']):,} classes"
    panel = _Panel(right + 44 + _MARGIN, bottom + room + 32 + _MARGIN, _file_name(side["model"]), subtitle)
    for (i, j), count in np.ndenumerate(counts):
        strength = math.sqrt(count / rows[i]["count"])  # so that a rare mistake shows
        ink = tuple(round(247 + (x - 247) * strength) for x in (_BLUE if i == j else _RED))
        x, y = left + j * cell, top + i * cell
        panel.box(x, y, x + cell - 1, y + cell - 1, ink)
        panel.text(x + cell / 2, y + cell / 2, str(count or ""), "mm", "white" if strength > 0.65 else _INK)
    for i, row in enumerate(rows):
        panel.text(left - 8, top + (i + 0.5) * cell, names[i], "rm")
        panel.text(right + 44, top + (i + 0.5) * cell, f"{row['accuracy']:.0%}", "rm", _GREY)
    for j, name in enumerate(names):
        panel.upright(left + (j + 0.5) * cell, bottom + 8, name)
    panel.upright(_MARGIN + 6, (top + bottom - _width("true class")) / 2, "true class", _GREY)
    panel.text((left + right) / 2, bottom + room + 26, "predicted class", "mm", _GREY)
    return panel.picture


def _layers(report: Row, width: int) -> Image.Image:
    """The axis ends above the best layer that has noise, and the line of exact ones runs along its top."""
    layers, worst = report["layers"], report["worst_layer"]
    values = [layer[key] for layer in layers for key in ("snr_db", "own_snr_db") if layer[key] < EXACT]
    low, high = max(10 * math.floor(min([0, *values]) / 10), -30), 10 * math.floor(max([10, *values]) / 10) + 10
    left, right, top, bottom = _MARGIN + 46, width - _MARGIN, _MARGIN + 78, _MARGIN + 358
    step = (right - left) / len(layers)
    subtitle = f"against {_file_name(report['reference'])}, on {report['layer_samples']:,} samples; higher is better"
    panel = _Panel(width, bottom + 40 + _MARGIN, "Signal-to-noise ratio of each layer", subtitle)

    def y(decibels: float) -> float:
        return bottom - (min(max(decibels, low), high) - low) / (high - low) * (bottom - top)

    for level in range(low, high + 1, 10 if high - low <= 90 else 20):
        panel.line([(left, y(level)), (right, y(level))], _GRID)
        panel.text(left - 8, y(level), f"{level} dB", "rm", _GREY)
    middles = [left + (i + 0.5) * step for i in range(len(layers))]
    half, every = min(0.4 * step, 24), math.ceil(40 / step)
    for x, layer in sorted(zip(middles, layers), key=lambda pair: pair[1] == worst):  # the worst goes on top
        ink, reach = (_RED, max(half, 1.5)) if layer == worst else (_PALE, half)
        if layer["own_snr_db"] < EXACT:
            panel.box(x - reach, y(layer["own_snr_db"]) - 1, x + reach, bottom, ink)
    for x, layer in list(zip(middles, layers))[::every]:
        panel.text(x, bottom + 12, "in" if layer["index"] is None else str(layer["index"]), "mm", _GREY)
    panel.line([(x, y(layer["snr_db"])) for x, layer in zip(middles, layers)], _BLUE, 2)
    panel.text((left + right) / 2, bottom + 34, "operator", "mm", _GREY)
    legend = [(_BLUE, 1, "with the noise of all layers before it"), (_PALE, 6, "its own noise alone, if it has any")]
    legend += [(_RED, 6, f"loses most: {layer_title(worst)}, {worst['own_snr_db']:.1f} dB")] if worst else []
    x = left
    for ink, reach, text in legend:
        panel.box(x, top - 20 - reach, x + 14, top - 20 + reach, ink)
        panel.text(x + 20, top - 20, text.encode("ascii", "replace").decode())
        x += 44 + _width(text)
    return panel.picture
