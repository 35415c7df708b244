"""Weights on the device and peak host memory for each model of a folder, once every signature has run.

python -m tools.large.memory FOLDER --device gpu

Weights should take at most 1.15 times the file. On a GPU, the process should peak at 1.3 times the file plus 400 MB at
most; a CPU device keeps its buffers in the process too. The peak includes the driver's compiler for kernels that are
not in its cache yet. The exit status is 1 if a model failed or passed a bound.
"""

import json
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import click
import numpy as np

from tflrun import Error, Interpreter
from tflrun.opencl import discovery
from tools.large.worker import Reply, Worker

COLUMNS = {
    "file_bytes": "File",
    "weight_bytes": "Weights on the device",
    "weight_bound": "Bound",
    "idle_bytes": "Python and the driver",
    "peak_bytes": "Peak host memory",
    "peak_bound": "Bound",
}


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def footprint(path: Path, device: str, precision: str) -> Iterator[Reply]:
    discovery.find(device)
    idle = peak_bytes()
    interpreter = Interpreter(path, device=device, precision=precision)
    runners = [interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()]
    for runner in runners:
        runner(**{name: np.zeros(x["shape"], x["dtype"]) for name, x in runner.get_input_details().items()})
    if not runners:
        interpreter.allocate_tensors()
        interpreter.invoke()
    yield {
        "signatures": len(runners),
        "weight_bytes": interpreter.open_model.backend.weights.nbytes,
        "idle_bytes": idle,
        "peak_bytes": peak_bytes(),
    }


def verdict(row: Reply) -> str:
    over = [kind for kind in ("weight", "peak") if row.get(f"{kind}_bytes", 0) > row.get(f"{kind}_bound", np.inf)]
    return row.get("failure") or ", ".join(f"over the {kind} bound" for kind in over) or "within"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--device", default="gpu", show_default=True)
@click.option("--precision", default="exact", show_default=True)
@click.option("--models", default="", help="Only files whose names start with one of these, as in resnet,vit.")
@click.option("--jobs", type=click.IntRange(1), default=4, show_default=True, help="Processes at once.")
@click.option("--timeout", default=300.0, show_default=True, help="Seconds for each model.")
@click.option("--output", type=Path, help="Write all figures as JSON, after each model.")
def main(
    folder: Path, device: str, precision: str, models: str, jobs: int, timeout: float, output: Path | None
) -> None:
    try:
        found = discovery.find(device)
    except Error as error:
        raise click.ClickException(str(error)) from None
    named = [path for path in sorted(folder.iterdir()) if path.name.startswith(tuple(models.split(",")))]
    if not (paths := [path for path in named if path.suffix in (".tflite", ".litertlm")]):
        raise click.ClickException(f"{folder} has no such .tflite or .litertlm file")

    def measure(path: Path) -> Reply:
        size = path.stat().st_size
        row = {"model": path.name, "file_bytes": size, "weight_bound": round(1.15 * size)}
        row |= {"peak_bound": round(1.3 * size + 400e6)} if found.kind == "gpu" else {}
        with closing(Worker(footprint, path, device, precision, timeout=timeout)) as worker:
            return row | worker.reply()

    header, rows = ["Model", "Signatures", *COLUMNS.values(), "Result"], []
    click.echo(f"{found.name}, MB\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    with ThreadPoolExecutor(jobs) as threads:
        for row in threads.map(measure, paths):
            sizes = [f"{row[key] / 1e6:,.1f}" if key in row else "" for key in COLUMNS]
            click.echo(f"| {' | '.join([row['model'], str(row.get('signatures', '')), *sizes, verdict(row)])} |")
            rows.append(row)
            if output:
                output.write_text(json.dumps({"device": found.name, "precision": precision, "models": rows}, indent=1))
    sys.exit(any(verdict(row) != "within" for row in rows))


if __name__ == "__main__":
    main()
