"""`tflrun check`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import model_options, note, print_json, say


@click.command("check")
@model_options
def command(
    model: Path, as_json: bool, device: str | None, kernels: str | None, precision: str, **options: Any
) -> None:
    """Compare the results with LiteRT's reference kernels.

    Every signature runs, and one that has state runs four times. INPUTS go to the main graph.
    """
    from tflrun.cli.feed import Request
    from tflrun.verify.check import check

    feed = Request(model, device="numpy", **options).read()[1] if options["inputs"] else None
    report = check(model, feed, seed=options["seed"], device=device, kernels=kernels, precision=precision)
    if feed is None:
        note(f"No input was given: used random data with seed {options['seed']}.")
    if as_json:
        outputs = [
            {"name": name, "passed": comparison.passed, **asdict(comparison)} for name, comparison in report.outputs
        ]
        print_json({"model": str(model), **asdict(report), "outputs": outputs})
    else:
        for name, comparison in report.outputs:
            say(f"{name.strip() or 'output'}: {comparison}")
        for remark in report.notes:
            say(f"Note: {remark}.")
        if report.first_difference:
            say(f"First difference: {report.first_difference}")
        against = f"LiteRT ({report.resolver})"
        if any(comparison.against_formula for _, comparison in report.outputs):
            against = f"tflrun's own formulas where the notes say so, and elsewhere {against}"
        say(f"{'PASS' if report else 'FAIL'}: {model.name} on {report.device} against {against}")
    sys.exit(0 if report else 1)
