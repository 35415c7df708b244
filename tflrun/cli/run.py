"""`tflrun MODEL [INPUT...]`."""

import os
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import answer_options, model_options, note, print_json, print_table, say
from tflrun.errors import InputError

_PICTURES = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP"}


@click.command("run")
@model_options
@answer_options
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    help="Draw the answer on the picture (.png, .jpg, .webp, .bmp), or save the outputs by name (.npz).",
)
def command(
    model: Path,
    as_json: bool,
    labels: Path | None,
    task: str,
    threshold: float | None,
    output: Path | None,
    **options: Any,
) -> None:
    """Run MODEL on INPUTS and give its answer.

    INPUTS are pictures, WAV, text, .npy or .npz files, in order or as NAME=FILE.
    """
    from tflrun.cli.feed import Request
    from tflrun.core import files
    from tflrun.metadata.labels import read as read_labels
    from tflrun.model import distinct
    from tflrun.tasks.answers import Reader

    suffix = output.suffix.lower() if output else ""
    if output and suffix != ".npz" and suffix not in _PICTURES:
        raise InputError(f"--output must name a .npz file or a picture ({', '.join(_PICTURES)}), not {output}")
    request = Request(model, **options)
    if output and os.path.exists(output) and any(os.path.exists(x) and output.samefile(x) for _, x in request.files):
        raise InputError(f"--output would replace the input {output}")
    loaded = request.model
    reader = Reader(loaded, task, read_labels(labels) if labels else None, threshold)
    request.announce_graph()
    sample, feed = request.read()
    if suffix in _PICTURES and sample.picture is None:
        raise InputError(f"--output {output} needs a picture among the inputs to draw on")
    arrays = loaded.run(feed)
    answer = reader(arrays, sample.viewport)
    if output and suffix == ".npz":
        names = distinct([summary["name"] for summary in answer.result["outputs"]], "output")
        with files.replacing(output) as file:
            files.write_arrays(file, dict(zip(names, arrays)))
    elif output and sample.picture and sample.viewport:
        from tflrun.tasks.drawing import draw

        if answer.result["task"] == "raw":
            raise InputError(
                "these outputs are no scores, mask, boxes or keypoints: name the --task, or save a .npz file"
            )
        with files.replacing(output) as file:
            draw(sample.picture, sample.viewport, answer).save(file, _PICTURES[suffix], quality=92)
    for text in answer.notes:
        note(text)
    device = loaded.interpreter.device_name
    if as_json:
        print_json({"model": str(model), "device": device, "notes": sample.notes + answer.notes, **answer.result})
    else:
        say(f"{model.name} on {device}")
        _print(answer.result)


def _print(result: dict[str, Any]) -> None:
    for summary in result["outputs"]:
        digits = ".6g" if "float" in summary["dtype"] else "d"
        content = f"from {summary['min']:{digits}} to {summary['max']:{digits}}" if "min" in summary else ""
        if "values" in summary:
            content = " ".join(
                repr(value) if isinstance(value, str) else format(value, digits) for value in summary["values"]
            )
        say(f"{summary['name']}: {summary['dtype']}{summary['shape']} {content}".rstrip())
        if summary.get("top") == []:
            say(f"No score reaches {summary['threshold']:g}.")
        elif "top" in summary:
            stored = isinstance(summary["top"][0]["raw"], int)
            _table("Class", summary["top"], score=".4f", **{"raw": "d"} if stored else {})
    if "segments" in result:
        _table("Class", result["segments"], pixels=",", share=".1%")
    if result.get("detections"):
        edges = ("left", "top", "right", "bottom")
        rows = [item | dict(zip(edges, item["box"])) for item in result["detections"]]
        _table("Class", rows, score=".3f", **dict.fromkeys(edges, ".4g"))
    for pose in result.get("poses", []):
        _table("Point", pose["keypoints"], x=".4g", y=".4g", score=".3f")
    if [] in (result.get("detections"), result.get("poses")):
        say(f"No score reaches {result['threshold']:g}.")


def _table(heading: str, items: list[dict[str, Any]], **formats: str) -> None:
    formats = {"index": "", **({"label": ""} if any(item["label"] for item in items) else {}), **formats}
    rows = ([format(item[key], spec) for key, spec in formats.items()] for item in items)
    print_table([heading, *map(str.capitalize, list(formats)[1:])], rows)
