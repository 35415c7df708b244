"""`tflrun batch`."""

import os
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tflrun.cli.common import (
    answer_options,
    device_options,
    json_option,
    note,
    picture_options,
    prepare_for_workers,
    print_json,
    say,
    with_progress,
)

if TYPE_CHECKING:
    from tflrun.bulk.ledger import Ledger


@click.command("batch")
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--output", required=True, type=click.Path(path_type=Path), help="A .jsonl file: a line for each input.")
@click.option("--resume", is_flag=True, help="Keep the lines of files that have not changed, and add the rest.")
@click.option("--retry", is_flag=True, help="Resume, and also run the files again whose lines hold an error.")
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
    retry: bool,
    overwrite: bool,
    workers: int | None,
    address: str | None,
    labels: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run MODEL on every file in FOLDER and below it."""
    from tflrun.bulk import cluster, legacy, pool
    from tflrun.bulk.folder import StoppedError
    from tflrun.bulk.ledger import Ledger
    from tflrun.errors import InputError
    from tflrun.metadata.labels import read as read_labels
    from tflrun.predictor import Predictor

    if (resume or retry) and overwrite:
        raise click.UsageError(f"--{'resume' if resume else 'retry'} and --overwrite exclude each other")
    start = time.perf_counter()
    prepare_for_workers()
    for key in ("device", "kernels"):  # a cluster's nodes do not see this shell's variables
        options[key] = options[key] or os.environ.get(f"TFLRUN_{key.upper()}")
    predictor = Predictor(model, labels=read_labels(labels) if labels else None, **options)
    digests = [predictor.digest]
    if labels and (resume or retry):
        earlier_labels = legacy.labels(labels.read_bytes()) if labels.is_file() else None  # a pipe reads only once
        if earlier_labels and earlier_labels != predictor.choices["labels"]:
            digests.append(predictor.with_choices(labels=earlier_labels).digest)
    with Ledger(folder, output, digests, resume, overwrite, retry) as ledger:
        _describe_resumed(ledger, labels)
        if count := len(ledger.spot_checks) + ledger.total - ledger.done:
            if chosen := predictor.feeder.describe():
                note(f"Pictures are {chosen}.")
            if len(predictor.feeder.inputs) > 1:
                note("The model has several inputs: a .npz file can fill them all, and those left over get zeros.")
            names = chain(ledger.spot_checks, ledger.pending())
            if address:
                results = cluster.results(predictor, folder, names, address, workers)
            else:
                results = pool.results(predictor, folder, names, count, workers)
            new = _without_spot_checks(results, ledger)
            try:
                with closing(results), closing(with_progress(new, ledger.total, done=ledger.done)) as shown:
                    for name, result in shown:
                        ledger.add(name, result)
            except StoppedError as error:
                raise InputError(f"{error}; --resume goes on from there") from None
    for remark in predictor.reader.remark, ledger.first_error and f"The first failure: {ledger.first_error}":
        if remark:
            note(remark)
    seconds = time.perf_counter() - start
    if as_json:
        counts = {"inputs": ledger.total, "failed": ledger.failed, "resumed": ledger.resumed}
        counts |= {"changed": ledger.changed, "retried": ledger.retried}
        print_json({"model": str(model), "output": str(output), **counts, "seconds": seconds})
    else:
        earlier = f", {ledger.resumed:,} from earlier" if ledger.resumed else ""
        say(f"{output}: {ledger.total:,} inputs in {seconds:.1f} s, {ledger.failed:,} failed{earlier}")


def _describe_resumed(ledger: "Ledger", labels: Path | None) -> None:
    if ledger.by_size:
        note(
            f"{ledger.by_size:,} lines from an earlier tflrun have no checksum: "
            "their files are trusted by size alone, and the lines stay as they are."
        )
    if ledger.relabelled:
        note(
            f"This version would answer otherwise than {ledger.relabelled:,} kept lines: "
            f"it reads other names from {labels}. --overwrite runs all again."
        )
    if ledger.changed:
        note(f"{ledger.changed:,} files have changed since they got their lines, and are run again.")


def _without_spot_checks(results: Iterable[tuple[str, Any]], ledger: "Ledger") -> Generator[tuple[str, Any]]:
    """The results for the output. The others are compared with the lines that an earlier tflrun gave their files."""
    from tflrun.bulk.legacy import difference

    warned = bool(ledger.relabelled)
    for name, result in results:
        if name not in ledger.spot_checks:
            yield name, result
        elif not warned and (key := difference(ledger.spot_checks[name], result)):
            warned = True
            note(
                f"This version would answer otherwise than the kept lines, unless the files have changed: "
                f"for {name}, `{key}` differs. --overwrite runs all again."
            )
