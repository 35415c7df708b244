"""What the commands share: options, opening a model, and printing."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from tflrun.errors import DeviceError, InputError

if TYPE_CHECKING:
    from tflrun.executor import Executor
    from tflrun.interpreter import Interpreter

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else on standard output.")
batch_option = click.option("--batch-size", type=click.IntRange(1), help="Run this many samples at once.")


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """MODEL, INPUTS, `as_json`, `seed` and the keywords of `Interpreter`."""
    decorators = [
        click.argument("model", type=click.Path(path_type=Path)),
        click.argument("inputs", nargs=-1, type=click.Path(path_type=Path)),
        click.option(
            "--device", help="auto, gpu, cpu, numpy or part of a device's name. [default: TFLRUN_DEVICE or auto]"
        ),
        click.option("--kernels", help="tuned, simple or simple:OPERATOR,... [default: TFLRUN_KERNELS or tuned]"),
        click.option("--precision", type=click.Choice(["exact", "fast"]), default="exact", show_default=True),
        click.option(
            "--seed", type=click.IntRange(0), default=0, help="Seed of the random data that stands in for INPUTS."
        ),
        json_option,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def printable(text: str) -> str:
    """Text from a model or a file, with no control characters left for a terminal to act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def print_json(data: object) -> None:
    """JSON has no NaN or infinity, so they become null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [strict(value) for value in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    click.echo(json.dumps(strict(data), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        *(Column(heading, overflow="fold") for heading in headings),
        box=box.SIMPLE_HEAD,
        title=title,
        title_justify="left",
    )
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400
    console.print(table)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    draft = path.parent / f".{path.name}.{os.getpid()}.part"
    try:
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def executor_of(interpreter: "Interpreter") -> "Executor":
    """What ran the last invocation, for commands that make no sense on NumPy."""
    from tflrun.executor import Executor

    stage = interpreter._session.last
    if stage is None or not isinstance(stage.runner, Executor):
        raise DeviceError("this command needs an OpenCL device; `tflrun devices` lists them")
    return stage.runner
