"""`tflrun evaluate`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import (
    PICTURE_FORMATS,
    Numbers,
    device_options,
    json_option,
    note,
    picture_options,
    prepare_for_workers,
    print_json,
    print_table,
    say,
    signature_option,
    with_progress,
)
from tflrun.errors import InputError

_CLASS_ROWS, _LAYER_ROWS, _WORST_ROWS, _LETTERS = 40, 100, 20, 44  # a longer table shows only its worst rows
_PYTHON_MODULE = re.compile(r"(\w+\.){2,}(?=[A-Z])")  # such as torch.nn.modules.conv.
_FILE = click.Path(path_type=Path)


@click.command("evaluate")
@click.argument("model", type=_FILE)
@click.argument("folder", type=_FILE)
@click.option("--against", type=_FILE, help="A twin, such as the float original: compare its answers and layers.")
@click.option("--output", type=_FILE, help="Where the picture goes. [default: MODEL.evaluation.png, in this folder]")
@click.option("--labels", type=_FILE, help="Class names in the model's order. [default: the model's]")
@picture_options
@click.option("--against-mean", type=Numbers(), help="The twin's own --mean.")
@click.option("--against-std", type=Numbers(), help="The twin's own --std.")
@click.option(
    "--layer-samples", type=click.IntRange(0), default=32, show_default=True, help="Files for comparing layers."
)
@click.option("--full", is_flag=True, help="List every class and layer, however many there are.")
@click.option("--batch-size", type=click.IntRange(1), help="Samples at once. [default: up to 64 on a GPU, else 1]")
@click.option("--workers", type=click.IntRange(1), help="Decoding processes. [default: one a core]")
@device_options
@signature_option
@json_option
def command(
    model: Path,
    folder: Path,
    against: Path | None,
    output: Path | None,
    labels: Path | None,
    layer_samples: int,
    full: bool,
    workers: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure the accuracy of MODEL on FOLDER, which has a subfolder for each class."""
    prepare_for_workers()
    from tflrun.core.files import replacing
    from tflrun.evaluation.charts import draw
    from tflrun.evaluation.dataset import Dataset
    from tflrun.evaluation.report import Evaluation
    from tflrun.metadata.labels import read as read_labels

    given, twin = (
        {key: value for key in ("mean", "std") if (value := options.pop(prefix + key)) is not None}
        for prefix in ("", "against_")
    )
    if twin and not against:
        raise click.UsageError("--against-mean and --against-std need --against")
    output = _checked(output or Path(f"{model.stem}.evaluation.png"), folder)
    opening = {key: options.pop(key) for key in ("signature", "device", "kernels", "precision")}
    evaluation = Evaluation(Dataset(folder, output), opening, with_progress, note)
    paths, scalings = [model, against] if against else [model], [given, twin] if twin else [given]
    candidates = evaluation.candidates(paths, scalings, read_labels(labels) if labels else None, **options)
    report = evaluation.run(candidates, workers, layer_samples)
    report["output"] = None
    try:  # the figures are worth printing even if the picture cannot be saved
        if picture := draw(report):
            with replacing(output) as file:
                picture.save(file, PICTURE_FORMATS[output.suffix.lower()], quality=95)
            report["output"] = str(output)
    finally:
        print_json(report) if as_json else _print(report, full)
        if report["errors"]:
            first = report["errors"][0]["error"]
            note(f"{report['failed']:,} of {report['inputs']:,} files failed, and do not count. The first: {first}")
        for warning in report["warnings"]:
            note(f"Warning: {warning}")


def _checked(output: Path, folder: Path) -> Path:
    if output.suffix.lower() not in PICTURE_FORMATS:
        raise InputError(
            f"--output is the picture, and must end in {', '.join(PICTURE_FORMATS)}; --json prints the figures"
        )
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if output.exists() and folder.resolve() in output.resolve().parent.parents:
        raise InputError(f"--output would replace the sample {output}")
    return output


def _print(report: Mapping[str, Any], full: bool) -> None:
    from tflrun.evaluation.charts import layer_title

    sides = [side for side in (report, report.get("against")) if side and side["classes"]]
    if sides:
        _print_classes(sides, full)
    if report.get("layers"):
        _print_layers(report, full)
    for side in sides:
        correct, count = (sum(row[key] for row in side["classes"]) for key in ("correct", "count"))
        say(f"{side['model']}: accuracy {side['accuracy']:.2%} ({correct:,} of {count:,}), top five {side['top5']:.2%}")
    if report.get("agreement") is not None:
        say(f"Agreement on the best class: {report['agreement']:.2%}")
    if worst := report.get("worst_layer"):
        say(f"Loses most: {layer_title(worst)} ({_short(worst['name'])}), {worst['own_snr_db']:.1f} dB on its own")
    elif report.get("layers"):
        say("No layer differs from its twin.")
    if report["output"]:
        say(f"Picture: {report['output']}")


def _print_classes(sides: Sequence[Mapping[str, Any]], full: bool) -> None:
    rows, title = sides[0]["classes"], None
    twins = [{row["name"]: row for row in side["classes"]} for side in sides[1:]]
    if len(rows) > _CLASS_ROWS and not full:
        title = f"The {_WORST_ROWS} weakest of {len(rows):,} classes (--full lists all)"
        rows = sorted(rows, key=lambda row: row["accuracy"])[:_WORST_ROWS]
    table = []
    for row in rows:
        mistake = next((f"{name} ({n:,})" for name, n in row["answers"].items() if name != row["name"]), "")
        shares = (f"{x['accuracy']:.1%}" for x in (row, *(twin[row["name"]] for twin in twins)))
        table.append((row["name"], f"{row['count']:,}", *shares, mistake))
    print_table(["class", "files", "accuracy", *["twin's"] * len(twins), "most often taken for"], table, title)


def _print_layers(report: Mapping[str, Any], full: bool) -> None:
    from tflrun.evaluation.charts import layer_title
    from tflrun.evaluation.noise import EXACT

    def figure(decibels: float) -> str:
        return "exact" if decibels == EXACT else f"{decibels:5.1f}"

    layers, title = report["layers"], f"Signal-to-noise ratio in dB against {report['reference']}"
    if len(layers) > _LAYER_ROWS and not full:
        title += f": the {_WORST_ROWS} worst of {len(layers):,} layers, and the last (--full lists all)"
        worst = sorted(layers, key=lambda layer: layer["own_snr_db"])[:_WORST_ROWS]
        layers = [layer for layer in layers if layer in worst or layer is layers[-1]]
    rows = ((layer_title(x), figure(x["snr_db"]), figure(x["own_snr_db"]), _short(x["name"])) for x in layers)
    print_table(["layer", "so far", "own", "tensor"], rows, title)


def _short(name: str) -> str:
    """A converter joins the names of all that it fused, and each is a path that ends in what tells it apart."""
    first = _PYTHON_MODULE.sub("", name.partition(";")[0] or name)
    return first if len(first) <= _LETTERS else "..." + first[3 - _LETTERS :]
