"""`tflrun tune`."""

from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import batch_option, executor_of, model_options, print_json, say
from tflrun.errors import InputError


@click.command("tune")
@model_options
@batch_option
@click.option(
    "--rounds", type=click.IntRange(2, 32), default=12, show_default=True, help="Kernels to try for each step."
)
def command(model: Path, inputs: tuple[Path, ...], seed: int, as_json: bool, rounds: int, **options: Any) -> None:
    """Search for faster tilings, and store them for later runs on this device."""
    from rich.console import Console
    from rich.progress import Progress

    from tflrun import tuning
    from tflrun.cli.feed import run_once
    from tflrun.search import search

    executor, console = executor_of(run_once(model, inputs, seed, **options)[0]), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Tuning", total=rounds)
        outcome = search(executor, rounds, lambda: progress.advance(task))
    try:
        file = tuning.store(executor.device, outcome.choices)
    except OSError as error:
        raise InputError(f"cannot store the choices in {tuning.path(executor.device)}: {error.strerror}") from None
    if as_json:
        return print_json(
            {
                "before_us": outcome.before_us,
                "after_us": outcome.after_us,
                "choices": len(outcome.choices),
                "file": str(file),
            }
        )
    say(f"Time on {executor.device.name}: {outcome.before_us:.1f} µs before, {outcome.after_us:.1f} µs after.")
    return say(f"Stored {len(outcome.choices)} choices in {file}")
