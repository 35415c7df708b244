"""`tflrun tune`."""

import sys
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import plan_options, print_json, say
from tflrun.errors import InputError


@click.command("tune")
@plan_options
@click.option(
    "--rounds", type=click.IntRange(2, 32), default=12, show_default=True, help="Kernels to try for each step."
)
def command(model: Path, as_json: bool, rounds: int, **options: Any) -> None:
    """Search for faster tilings, and store them for this device."""
    from rich.console import Console
    from rich.progress import Progress

    from tflrun.cli.feed import Request
    from tflrun.core.progress import reserved
    from tflrun.opencl import tuning_cache
    from tflrun.perf.autotune import search

    request, console = Request(model, **options), Console(stderr=True)
    device = request.require_device()
    request.run_once()
    executors = [x for x in request.executors() if not x.plan.lowered.external]  # a loop cannot be tried step by step
    with reserved(), Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Tuning", total=rounds * len(executors))
        outcomes = [
            search(executor, request.session.backend.weights, rounds, lambda: progress.advance(task))
            for executor in executors
        ]
    choices = {key: name for outcome in outcomes for key, name in outcome.choices.items()}
    before, after = sum(x.before_us for x in outcomes), sum(x.after_us for x in outcomes)
    try:
        file = tuning_cache.store(device, choices)
    except OSError as error:
        raise InputError(f"cannot store the choices in {tuning_cache.path(device)}: {error.strerror}") from None
    if as_json:
        return print_json({"before_us": before, "after_us": after, "choices": len(choices), "file": str(file)})
    say(f"Time on {device.name}: {before:.1f} µs before, {after:.1f} µs after.")
    return say(f"Stored the choices in {file}" if choices else "No other tiling was faster.")
