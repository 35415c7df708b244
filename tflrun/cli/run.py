"""`tflrun MODEL [INPUT...]`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from tflrun.cli.common import (
    PICTURE_FORMATS,
    answer_options,
    model_options,
    note,
    open_device_early,
    print_json,
    print_table,
    say,
)
from tflrun.errors import InputError

if TYPE_CHECKING:
    from tflrun.tasks.feeding import Sample

_MOST_POINTS = 200  # in a table
_OVER_TIME = (".jsonl", ".mp4")


@click.command("run")
@model_options
@answer_options
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    help="Draw the answer on the picture (.png, .jpg, .webp, .bmp) or the video (.mp4), "
    "write a line for each frame or window (.jsonl), or save the outputs by name (.npz).",
)
@click.option(
    "--batch-size", type=click.IntRange(1), help="Frames or windows at once. [default: up to 64 on a GPU, else 1]"
)
def command(
    model: Path,
    as_json: bool,
    labels: Path | None,
    task: str,
    threshold: float | None,
    iou: float | None,
    landmarks: Path | None,
    sigmoid: bool,
    output: Path | None,
    batch_size: int | None,
    **options: Any,
) -> None:
    """Run MODEL on INPUTS and give its answer.

    INPUTS are pictures, videos, sounds, text, .npy or .npz files, in order or as NAME=FILE.
    """
    open_device_early(options["device"], runs_once=True)
    from tflrun.cli.feed import Request
    from tflrun.core import files
    from tflrun.metadata.labels import read as read_labels
    from tflrun.model import distinct
    from tflrun.tasks.answers import Reader

    suffix = output.suffix.lower() if output else ""
    if output and suffix not in (".npz", *_OVER_TIME, *PICTURE_FORMATS):
        kinds = f"a .npz, .jsonl or .mp4 file or a picture ({', '.join(PICTURE_FORMATS)})"
        raise InputError(f"--output must name {kinds}, not {output}")
    request = Request(model, follow="always" if suffix in _OVER_TIME else "long", **options)
    if output and os.path.exists(output) and any(os.path.exists(x) and output.samefile(x) for _, x in request.files):
        raise InputError(f"--output would replace the input {output}")
    loaded = request.model
    loaded.session.backend.runs_once = True
    reading: Any = dict(task=task, threshold=threshold, iou=iou, sigmoid=sigmoid)
    reading["labels"] = read_labels(labels) if labels else None
    reader, heading = Reader(loaded, **reading), {"model": str(model), "device": loaded.interpreter.device_name}
    if not loaded.signature and any(key.startswith("prefill") for key in loaded.signatures):
        note("To give text to a language model, use `tflrun generate` or `tflrun chat`.")
    request.announce_graph()
    running = reader.with_tail(loaded, keep_outputs=suffix == ".npz")
    sample, feed = request.read(running)
    if output:
        _check_output(output, sample)
    if sample.recording:
        from tflrun.cli.timeline import follow
        from tflrun.predictor import Predictor

        choices = {key: value for key, value in options.items() if key not in ("inputs", "seed")}
        predictor = Predictor(
            cast(Any, loaded._stored), batch_size=batch_size, landmarks=landmarks, **reading, **choices
        )
        whole = follow(predictor, sample, output, heading, as_json)
        if "outputs" in whole and not as_json:
            say("Over the whole recording:")
            _print(whole)
        if "error" in whole:
            raise InputError(whole["error"])
        return
    arrays = running.run(feed)
    answer = reader(arrays, sample.viewport)
    if landmarks:
        from tflrun.predictor.landmarker import Landmarker
        from tflrun.tasks.media.pictures import frame

        second = Landmarker(landmarks, reader, **{key: options[key] for key in ("device", "kernels", "precision")})
        if sample.picture is None:
            raise InputError("--landmarks needs a picture or a video among the inputs")
        second.add([answer], [frame(sample.picture)])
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
            draw(sample.picture, sample.viewport, answer).save(file, PICTURE_FORMATS[suffix], quality=92)
    for text in answer.notes:
        note(text)
    if as_json:
        print_json({**heading, "notes": sample.notes + answer.notes, **answer.result})
    else:
        say(f"{model.name} on {heading['device']}")
        _print(answer.result)


def _check_output(output: Path, sample: "Sample") -> None:
    """Refuse a file that these inputs cannot give."""
    from tflrun.tasks.media.recordings import SOUND, VIDEO

    suffix, kind = output.suffix.lower(), sample.recording and sample.recording.kind
    if suffix in PICTURE_FORMATS and kind == VIDEO:
        raise InputError(f"for a video, --output must name a .jsonl, .mp4 or .npz file, not {output}")
    if suffix in PICTURE_FORMATS and (kind or sample.picture is None):
        raise InputError(f"--output {output} needs a picture among the inputs to draw on")
    if suffix == ".mp4" and kind in (None, SOUND):
        raise InputError(f"--output {output} needs a video among the inputs to draw on")
    if suffix == ".jsonl" and not kind:
        raise InputError(f"--output {output} needs a video or a sound among the inputs")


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
        if "label" in pose:
            say(f"{pose['label'] or 'Pose'} with a score of {pose['score']:.3f}:")
        if len(points := pose["keypoints"]) > _MOST_POINTS:
            say(f"{len(points)} keypoints, which --json lists and --output draws.")
        else:
            _table("Point", points, x=".4g", y=".4g", score=".3f")
    if result.get("detections", result.get("poses")) == []:
        say(f"No score reaches {result['threshold']:g}.")


def _table(heading: str, items: list[dict[str, Any]], **formats: str) -> None:
    formats = {"index": "", **({"label": ""} if any(item["label"] for item in items) else {}), **formats}
    rows = ([format(item[key], spec) for key, spec in formats.items()] for item in items)
    print_table([heading, *map(str.capitalize, list(formats)[1:])], rows)
