"""An answer drawn on its picture, with a legend."""

import colorsys
import math
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tflrun.metadata.labels import is_placeholder
from tflrun.tasks.decoders import skeletons
from tflrun.tasks.decoders.base import Answer
from tflrun.tasks.decoders.heads import masks
from tflrun.tasks.media.pictures import Viewport

Colour = tuple[int, int, int]
Entry = tuple[Colour | None, str]

_SIDES = {"middle": (255, 214, 0), "left": (0, 200, 255), "right": (255, 64, 160)}
_OPACITY = 0.55
_ROWS, _LETTERS = 12, 32  # of the legend


def colour(index: int) -> Colour:
    """Hues a golden angle apart, so that no two classes with near numbers look alike."""
    red, green, blue = colorsys.hsv_to_rgb((0.382 * index + 0.55) % 1, 0.9, 1.0 if index % 2 else 0.85)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw(picture: Image.Image, viewport: Viewport, answer: Answer, steady: bool = False) -> Image.Image:
    """With `steady`, for a video, the picture keeps its size and the legend its corner."""
    plain, result = picture.convert("RGB"), answer.result
    canvas, unit = plain.copy(), max(min(plain.size) / 400, 1)
    font = ImageFont.load_default(13 * unit)
    if answer.mask is not None:
        canvas, legend = _mask(canvas, viewport, answer.mask, result["segments"])
    elif "detections" in result or "poses" in result:
        detections, pen = result.get("detections", []), ImageDraw.Draw(canvas)
        _instances(canvas, [item for item in detections if "mask" in item])
        poses = result.get("poses") or [item for item in detections if "keypoints" in item]
        parts = _poses(pen, poses, result["threshold"], unit)
        legend = _boxes(pen, detections, unit, font) + parts
    else:
        tops = (top for output in result["outputs"] for top in output.get("top", []))
        legend = [(None, f"{top['score']:.2f}  {ascii_name(top)}") for top in tops]
    legend = legend or [(None, f"no score reaches {result['threshold']:g}")]
    if steady:
        box = _legend(legend, unit, font)
        box.thumbnail((max(canvas.width // 2, 1), max(canvas.height // 2, 1)))
        canvas.paste(box)
        return canvas
    return _placed(_legend(legend, unit, font), canvas, plain, round(6 * unit))


def ascii_name(item: dict[str, Any]) -> str:
    """In ASCII, which is all that Pillow's own font has: accents go, and a name in another script gives its number."""
    letters = (c for c in unicodedata.normalize("NFKD", item["label"][: _LETTERS + 1]) if not unicodedata.combining(c))
    name = "".join(c if c.isascii() and c.isprintable() else "?" for c in letters)
    name = name if any(map(str.isalpha, name)) or (name and "?" not in name) else f"class {item['index']}"
    return name if len(name) <= _LETTERS else name[: _LETTERS - 3] + "..."


def _mask(
    canvas: Image.Image, viewport: Viewport, mask: np.ndarray, segments: Sequence[Any]
) -> tuple[Image.Image, list[Entry]]:
    """Class 0 stays uncoloured, unless its label says that it is no background."""
    colours = {
        item["index"]: colour(item["index"]) for item in segments if item["index"] or not is_placeholder(item["label"])
    }
    classes, cells = np.unique_inverse(mask)
    palette = np.array(
        [(*colours[i], 255 * _OPACITY) if i in colours else (0,) * 4 for i in classes.tolist()], np.uint8
    )
    layer = np.pad(palette[cells], ((0, 1), (0, 1), (0, 0)))  # for the cell -1, which the model did not see
    layer = layer.take(viewport.cells(0, mask.shape[1]), axis=1).take(viewport.cells(1, mask.shape[0]), axis=0)
    packed = layer.view(np.uint32)[..., 0]
    edge = (packed[1:, 1:] != packed[:-1, 1:]) | (packed[1:, 1:] != packed[1:, :-1])
    layer[1:, 1:][edge] = 255
    canvas = Image.alpha_composite(canvas.convert("RGBA"), Image.fromarray(layer)).convert("RGB")
    shares = (f"{item['share']:.0%}" if item["share"] >= 0.01 else "<1%" for item in segments)
    return canvas, [
        (colours.get(item["index"]), f"{ascii_name(item)}  {share}") for item, share in zip(segments, shares)
    ]


def _instances(canvas: Image.Image, detections: Sequence[Any]) -> None:
    """Each mask in the colour of its class, with a white edge that tells neighbours apart."""
    for item in reversed(detections):
        left, top = int(item["box"][0]), int(item["box"][1])
        inside = masks.decoded(item["mask"])[top : math.ceil(item["box"][3]) + 1, left : math.ceil(item["box"][2]) + 1]
        around = np.pad(inside, 1)
        edge = inside & ~(around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:])
        canvas.paste(colour(item["index"]), (left, top), Image.fromarray(inside * np.uint8(255 * _OPACITY)))
        canvas.paste("white", (left, top), Image.fromarray(edge))


def _boxes(pen: ImageDraw.ImageDraw, detections: Sequence[Any], unit: float, font: Any) -> list[Entry]:
    for item in reversed(detections):
        ink, text = colour(item["index"]), f"{ascii_name(item)} {item['score']:.2f}"
        pen.rectangle(item["box"], outline=ink, width=round(2 * unit))
        width, height = font.getlength(text) + 4 * unit, 16 * unit
        left, top = max(min(item["box"][0], pen.im.size[0] - width), 0), max(item["box"][1] - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=ink)
        dark = np.dot(ink, (0.3, 0.59, 0.11)) < 110
        pen.text((left + 2 * unit, top), text, fill="white" if dark else "black", font=font)
    kinds = [item["index"] for item in detections]
    names = {item["index"]: ascii_name(item) for item in detections}
    return [(colour(index), f"{name}  ({kinds.count(index)})") for index, name in names.items()]


def _poses(pen: ImageDraw.ImageDraw, poses: Sequence[Any], threshold: float, unit: float) -> list[Entry]:
    legend: dict[str, Colour] = {}
    for pose in poses:
        skeleton = skeletons.BY_COUNT.get(len(pose["keypoints"]))
        points = {
            point["index"]: point
            for point in pose["keypoints"]
            if point["score"] >= threshold and math.hypot(point["x"], point["y"]) < 4 * sum(pen.im.size)
        }
        places = {i: (point["x"], point["y"]) for i, point in points.items()}
        spread = max(np.ptp([*places.values()] or [(0, 0)], axis=0))
        radius = min(3.5 * unit, max(spread / 8 / math.sqrt(len(pose["keypoints"])), 0.7))  # crowded points stay apart
        parts = {i: _part(pose, point, skeleton) for i, point in points.items()}
        for first, second in (pair for chain in (skeleton.chains if skeleton else ()) for pair in pairwise(chain)):
            if first in points and second in points:
                ink = parts[first][0] if parts[first] == parts[second] else _SIDES["middle"]
                pen.line([places[first], places[second]], ink, max(round(0.7 * radius), 1))
        for i, (x, y) in places.items():
            legend[parts[i][1]] = ink = parts[i][0]
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), ink, "black" if radius > 2 else None)
    return [(ink, name) for name, ink in legend.items()]


def _part(pose: Any, point: Any, skeleton: skeletons.Skeleton | None) -> tuple[Colour, str]:
    """A keypoint's colour and its entry in the legend: a body's side, a whole hand or face, or else its own name."""
    if skeleton is None:
        return colour(point["index"] + 1), ascii_name(point)
    body = skeleton in (skeletons.COCO_BODY, skeletons.BLAZE_BODY)
    name = skeleton.names[point["index"]] if body else pose.get("label", "")
    side = next((side for side in _SIDES if name.startswith(side)), "middle")
    return _SIDES[side], side if body else ascii_name({"index": 0, "label": f"{name} keypoints".strip()})


def _legend(entries: list[Entry], unit: float, font: Any) -> Image.Image:
    if len(entries) > _ROWS:
        entries = [*entries[: _ROWS - 1], (None, f"and {len(entries) - _ROWS + 1} more")]
    margin, row, swatch = 6 * unit, 18 * unit, 11 * unit
    indent = margin + (swatch + margin) * any(ink for ink, _ in entries)
    width = indent + max(font.getlength(text) for _, text in entries) + margin
    legend = Image.new("RGB", (round(width), round(row * len(entries) + margin)), "white")
    pen = ImageDraw.Draw(legend)
    for number, (ink, text) in enumerate(entries):
        middle = margin / 2 + (number + 0.5) * row
        if ink:
            pen.rectangle((margin, middle - swatch / 2, margin + swatch, middle + swatch / 2), ink)
        pen.text((indent, middle - 8 * unit), text, fill="black", font=font)
    return legend


def _placed(legend: Image.Image, canvas: Image.Image, plain: Image.Image, margin: int) -> Image.Image:
    """In the corner where it hides least of what was drawn, or beside a picture that is too small for it."""
    right, bottom = canvas.width - legend.width - margin, canvas.height - legend.height - margin
    if min(right, bottom) < margin or 4 * legend.width * legend.height > canvas.width * canvas.height:
        wider = Image.new("RGB", (canvas.width + legend.width, max(canvas.height, legend.height)), "white")
        wider.paste(canvas)
        wider.paste(legend, (canvas.width, 0))
        return wider

    def hidden(corner: tuple[int, int]) -> int:
        box = (*corner, corner[0] + legend.width, corner[1] + legend.height)
        return int(np.count_nonzero(np.asarray(canvas.crop(box)) != np.asarray(plain.crop(box))))

    canvas.paste(legend, min(((margin, margin), (right, margin), (margin, bottom), (right, bottom)), key=hidden))
    return canvas
