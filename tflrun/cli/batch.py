"""`tflrun batch`."""

import os
import sys
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import answer_options, device_options, json_option, note, picture_options, print_json, say


@click.command("batch")
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--output", required=True, type=click.Path(path_type=Path), help="A .jsonl file: a line for each input.")
@click.option("--resume", is_flag=True, help="Keep the lines that the output has, and add the rest.")
@click.option("--overwrite", is_flag=True, help="Start again although the output has lines.")
@click.option("--batch-size", type=click.IntRange(1), help="Samples at once. [default: up to 64 on a GPU, else 1]")
@click.option(
    "--workers", type=click.IntRange(1), help="Decoding processes, or Ray actors. [default: one a core, or a GPU]"
)
@click.option(
    "--ray", "address", metavar="ADDRESS", help="Run on this Ray cluster; `local` starts one on this machine."
)
@device_options
@picture_options
@answer_options
@json_option
def command(
    model: Path,
    folder: Path,
    output: Path,
    resume: bool,
    overwrite: bool,
    workers: int | None,
    address: str | None,
    labels: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run MODEL on every file in FOLDER and below it."""
    from tflrun.bulk import cluster, pool
    from tflrun.bulk.ledger import Ledger
    from tflrun.labels import read as read_labels
    from tflrun.predictor import Predictor

    if resume and overwrite:
        raise click.UsageError("--resume and --overwrite exclude each other")
    start = time.perf_counter()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or each decoding process starts a thread for every core
    os.environ.setdefault("PYTHONSAFEPATH", "1")  # or it imports a script such as select.py from the current folder
    for key in ("device", "kernels"):  # a cluster's nodes do not see this shell's variables
        options[key] = options[key] or os.environ.get(f"TFLRUN_{key.upper()}")
    predictor = Predictor(model, labels=read_labels(labels) if labels else None, **options)
    with Ledger(folder, output, predictor.digest, resume, overwrite) as ledger:
        if ledger.done < ledger.total:
            if chosen := predictor.feeder.describe():
                note(f"Pictures are {chosen}.")
            if len(predictor.feeder.inputs) > 1:
                note("The model has several inputs: a .npz file can fill them all, and those left over get zeros.")
            if address:
                results = cluster.results(predictor, folder, ledger.pending(), address, workers)
            else:
                results = pool.results(predictor, folder, ledger.pending(), ledger.total - ledger.done, workers)
            with closing(results), closing(_with_progress(results, ledger.done, ledger.total)) as shown:
                for name, result in shown:
                    ledger.add(name, result)
    if ledger.changed:
        note(f"{ledger.changed:,} inputs have another size than when they got their lines; --overwrite runs all again.")
    for remark in predictor.reader.remark, ledger.first_error and f"The first failure: {ledger.first_error}":
        if remark:
            note(remark)
    seconds = time.perf_counter() - start
    if as_json:
        counts = {"inputs": ledger.total, "failed": ledger.failed, "resumed": ledger.resumed}
        print_json({"model": str(model), "output": str(output), **counts, "seconds": seconds})
    else:
        earlier = f", {ledger.resumed:,} from earlier" if ledger.resumed else ""
        say(f"{output}: {ledger.total:,} inputs in {seconds:.1f} s, {ledger.failed:,} failed{earlier}")


def _with_progress(results: Iterable[Any], done: int, total: int) -> Generator[Any]:
    if not sys.stderr.isatty():
        yield from results
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        yield from progress.track(results, total=total, completed=done)
