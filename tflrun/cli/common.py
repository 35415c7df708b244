"""What the commands share: options, opening a model, and printing."""

import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

_IN_WORDS = "\u00a0\u202f\u3000\u200c\u200d"  # spaces and joiners that Python counts as unprintable

PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP"}

survived_interrupts = threading.Semaphore(0)  # a command that goes on after Ctrl-C releases it
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else on standard output.")
signature_option = click.option("--signature", help="Take this signature instead of the main graph.")
batch_option = click.option("--batch-size", type=click.IntRange(1), help="Run this many samples at once.")


class Numbers(click.ParamType):
    name = "N[,N,N]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[float]:
        return [click.FLOAT.convert(part, param, ctx) for part in value.replace(",", " ").split()]


def together(*decorators: Callable[[Any], Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


device_option = click.option(
    "--device",
    help="auto, gpu, cpu, numpy or part of a device's name; gpu:1 is the second GPU. [default: TFLRUN_DEVICE or auto]",
)
kernels_option = click.option(
    "--kernels", help="tuned, portable, simple or simple:OPERATOR,... [default: TFLRUN_KERNELS or tuned]"
)
device_options = together(  # the keywords of `Interpreter`
    device_option,
    kernels_option,
    click.option("--precision", type=click.Choice(["exact", "fast", "half"]), default="exact", show_default=True),
)
picture_options = together(  # the keywords of `Feeder`
    click.option("--mean", type=Numbers(), help="Subtract this from pixels of 0 to 255. [default: the model's, or 0]"),
    click.option("--std", type=Numbers(), help="Then divide by this. [default: the model's, or 255]"),
    click.option("--fit", type=click.Choice(["stretch", "crop", "pad"]), default="stretch", show_default=True),
    click.option("--bgr", is_flag=True, help="Give the colours as blue, green, red, as OpenCV does."),
    click.option(
        "--rate",
        type=click.IntRange(1),
        help="The sample rate that the model takes. [default: the model's, or the file's]",
    ),
)
model_options = together(
    click.argument("model", type=click.Path(path_type=Path)),
    click.argument("inputs", nargs=-1, type=click.Path()),
    device_options,
    picture_options,
    click.option(
        "--seed", type=click.IntRange(0), default=0, help="Seed of the random data that stands in for INPUTS."
    ),
    json_option,
)
plan_options = together(model_options, signature_option, batch_option)
answer_options = together(
    signature_option,
    click.option("--labels", type=click.Path(path_type=Path), help="Class names: one on each line, CSV, JSON or YAML."),
    click.option(
        "--task",
        type=click.Choice(["auto", "classify", "segment", "detect", "pose", "raw"]),
        default="auto",
        help="How to read the outputs. [default: by metadata and shapes]",
    ),
    click.option("--threshold", type=float, help="The least score of a class, a box, a keypoint or a mask's pixel."),
    click.option("--iou", type=float, help="Suppress a box that overlaps a better one by more. [default: the makers']"),
    click.option(
        "--landmarks",
        type=click.Path(path_type=Path),
        help="A MediaPipe landmark model, for each face, palm or person that MODEL finds.",
    ),
    click.option("--sigmoid", is_flag=True, help="Turn a classifier's logits into scores from 0 to 1."),
    click.option(
        "--hop", type=float, help="Seconds from one window of a sound to the next. [default: a window's length]"
    ),
)


def open_device_early(wanted: str | None, runs_once: bool = False) -> None:
    """The driver starts while the rest of tflrun is imported and the model is read."""
    from tflrun.opencl import chosen_name, icd

    if (name := chosen_name(wanted)).lower() != "numpy":
        icd.load_drivers_early()
        from tflrun.opencl import discovery

        discovery.open_early(name, with_builders=runs_once)


def prepare_for_workers() -> None:
    """Until the command ends, a new process starts no thread for each core, and imports nothing from this folder."""
    for key in {"OPENBLAS_NUM_THREADS", "PYTHONSAFEPATH"} - os.environ.keys():
        os.environ[key] = "1"
        click.get_current_context().call_on_close(partial(os.environ.pop, key))


def printable(text: str) -> str:
    """Text from a model or a file, with no control characters left for a terminal to act on."""
    return "".join(c if c.isprintable() or c in _IN_WORDS else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def print_json(data: object) -> None:
    from tflrun.core.files import to_json

    click.echo(to_json(data, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        *(Column(heading, overflow="fold") for heading in headings),
        box=box.SIMPLE_HEAD,
        title=title and printable(title),
        title_justify="left",
    )
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400
    console.print(table)


def with_progress(items: Iterable[Any], total: int, title: str = "", done: int = 0) -> Generator[Any]:
    """The items, with a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    from tflrun.core.progress import reserved

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with reserved(), Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        yield from progress.track(items, total=total, completed=done, description=printable(title))
