"""`tflrun check`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import model_options, note, print_json, say


@click.command("check")
@model_options
def command(model: Path, inputs: tuple[Path, ...], seed: int, as_json: bool, **options: Any) -> None:
    """Compare the results with LiteRT's reference kernels."""
    from tflrun.checking import check
    from tflrun.cli.feed import read_inputs
    from tflrun.interpreter import Interpreter

    if not inputs:
        note(f"No input was given: using random data with seed {seed}.")
    feed = read_inputs(Interpreter(model, device="numpy"), inputs, seed) if inputs else None
    report = check(model, feed, seed=seed, **options)
    if as_json:
        outputs = [
            {"name": name, "passed": comparison.passed, **asdict(comparison)} for name, comparison in report.outputs
        ]
        print_json({"model": str(model), **asdict(report), "outputs": outputs})
    else:
        for name, comparison in report.outputs:
            say(f"{name}: {comparison}")
        for remark in report.notes:
            say(f"Note: {remark}.")
        if report.first_difference:
            say(f"First difference: {report.first_difference}")
        say(f"{'PASS' if report else 'FAIL'}: {model.name} on {report.device} against LiteRT ({report.resolver})")
    sys.exit(0 if report else 1)
