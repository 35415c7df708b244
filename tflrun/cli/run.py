"""`tflrun MODEL [INPUT...]`."""

from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import model_options, print_json, print_table, replacing, say
from tflrun.errors import InputError

_TOP = 5
_LISTED = 16  # an output this small is shown whole


@click.command("run")
@model_options
@click.option("--labels", type=click.Path(path_type=Path), help="A text file with one class name on each line.")
@click.option("--output", type=click.Path(path_type=Path), help="Save the outputs by name in this .npz file.")
def command(
    model: Path,
    inputs: tuple[Path, ...],
    seed: int,
    as_json: bool,
    labels: Path | None,
    output: Path | None,
    **options: Any,
) -> None:
    """Run MODEL on INPUTS, which are pictures or .npy files."""
    from tflrun.cli.feed import read_labels, run_once

    if output and output.suffix.lower() != ".npz":
        raise InputError(f"--output must name a .npz file, not {output}")
    names = read_labels(labels) if labels else None
    interpreter, _ = run_once(model, inputs, seed, **options)
    details = interpreter.get_output_details()
    arrays = [interpreter.get_tensor(detail["index"]) for detail in details]
    if output:
        _save(output, details, arrays)
    summaries = [_summary(detail, array, names) for detail, array in zip(details, arrays)]
    if names is not None and not any("top" in summary for summary in summaries):
        shapes = ", ".join(str(summary["shape"]) for summary in summaries)
        raise InputError(f"{labels} has {len(names)} labels, but no output has that many scores: they are {shapes}")
    if as_json:
        return print_json({"model": str(model), "device": interpreter.device_name, "outputs": summaries})
    say(f"{model.name} on {interpreter.device_name}")
    for summary in summaries:
        content = f"from {summary['min']:.6g} to {summary['max']:.6g}" if "min" in summary else ""
        if "values" in summary:
            content = " ".join(f"{value:.6g}" for value in summary["values"])
        say(f"{summary['name']}: {summary['dtype']}{summary['shape']} {content}")
        if "top" in summary:
            rows = ((top["index"], top["label"], f"{top['score']:.4f}", f"{top['raw']:g}") for top in summary["top"])
            print_table(["Class", "Label", "Score", "Raw"], rows)
    return None


def _summary(detail: dict[str, Any], array: Any, labels: list[str] | None) -> dict[str, Any]:
    summary = {"name": detail["name"], "index": detail["index"], "dtype": array.dtype.name, "shape": list(array.shape)}
    if not array.size or array.dtype.kind == "c":
        return summary
    summary |= {"min": array.min().item(), "max": array.max().item()}
    if array.size <= _LISTED:
        summary["values"] = array.ravel().tolist()
    if labels is not None and array.size == len(labels) == max(array.shape, default=1):
        (scale, zero), raw = detail["quantization"], array.ravel()
        scores = (raw.astype(float) - zero) * (scale or 1)
        best = (-scores).argsort(kind="stable")[:_TOP].tolist()
        summary["top"] = [
            {"index": i, "label": labels[i], "score": scores[i].item(), "raw": raw[i].item()} for i in best
        ]
    return summary


def _save(path: Path, details: list[dict[str, Any]], arrays: list[Any]) -> None:
    """Not by `np.savez`, whose own parameters would clash with tensors named "file" or "allow_pickle"."""
    from zipfile import ZipFile

    from numpy.lib.format import write_array

    names = [detail["name"] for detail in details]
    with replacing(path) as file, ZipFile(file, "w") as archive:
        for position, (name, array) in enumerate(zip(names, arrays)):
            unique = name if name and names.count(name) == 1 else f"{name or 'output'}_{position}"
            with archive.open(f"{unique}.npy", "w", force_zip64=True) as member:
                write_array(member, array)
