"""Speed and error of the .tflite files in a folder, beside PyTorch and LiteRT in the same run.

python -m tools.large.bench FOLDER --output figures.json --chart large.png

A file is compared with PyTorch if its name starts with resnet50, minilm, vit_base or whisper_tiny_encoder. Its inputs
are the arrays of NAME.npz if that lies beside it, and else random. Every case has a process. These build their kernels
at the same time, and then are timed one by one while the others sleep. The exit status is 1 if a case failed.

\b
Rows:
  device     invoke() with the inputs on the device, beside PyTorch's CUDA graphs
  batch      the same at batch 32, without Whisper
  host       host arrays in to host arrays out, beside LiteRT's best
  product    a float16 product of 4096 cubed, beside cuBLAS
  mobilenet  MobileNetV2 uint8 at batch 64, on the device
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np

from tflrun import Error, loader
from tflrun.opencl import discovery
from tools.large import report
from tools.large.architectures import product
from tools.large.pytorch import time_pytorch
from tools.large.report import COUNTERPARTS, architecture
from tools.large.runners import Case, time_litert, time_tflrun
from tools.large.worker import Reply, Worker

ROWS, PEERS = ("device", "batch", "host", "product", "mobilenet"), ("pytorch", "litert")
BATCHED, CLASSIFIERS = ("resnet50", "minilm", "vit_base"), ("resnet50", "vit_base")
MOBILENET = Path(__file__).parents[2] / "models/public/benchmark/mobilenet_v2_1.0_224_quant.tflite"
CORES = os.cpu_count() or 1


def model_cases(path: Path, rows: Sequence[str], precisions: Sequence[str], on_gpu: bool) -> Iterator[Case]:
    """A case whose outputs are a reference comes before those that are compared with it."""
    kind = architecture(path.stem)
    if "host" in rows:
        modes = [f"xnnpack-{threads}" for threads in sorted({min(CORES, 4), min(CORES, 16)})]
        yield from (Case(path, "litert", mode) for mode in modes + ["gpu-fp16", "gpu-fp32"] * on_gpu)
    for batch, compared in ((1, "device" in rows and kind), (report.BATCH, "batch" in rows and kind in BATCHED)):
        if compared or (batch == 1 and "host" in rows):
            yield from (Case(path, "tflrun", precision, batch) for precision in precisions)
        if compared:
            yield from (Case(path, "pytorch", COUNTERPARTS[precision], batch) for precision in precisions)


def is_quantized(path: Path) -> bool:
    try:
        return any(x.quantization for graph in loader.load_file(path).graphs for x in graph.operands.values())
    except Error:  # its cases report the reason
        return False


def measure(
    cases: Sequence[Case], start: Callable[[list[Case]], Worker], jobs: int, log: Callable[[str], None]
) -> Iterator[tuple[Case, Reply]]:
    """`jobs` workers build at once, then make their first runs at once, and then are timed one after another.

    The first runs wait for all to have built, so that PyTorch has the GPU to itself while it tunes cuDNN.
    """
    of_pytorch = [case for case in cases if case.runner == "pytorch"]
    groups = [of_pytorch] * bool(of_pytorch) + [[case] for case in cases if case.runner != "pytorch"]
    for first in range(0, len(groups), jobs):
        workers = {start(group): group for group in groups[first : first + jobs]}
        failures = {worker: worker.reply() for worker in workers}
        log(f"built {first + len(workers)} of {len(groups)}")
        for worker in workers:
            worker.resume()
        failures = {worker: failures[worker] or worker.reply() for worker in workers}
        for worker, group in workers.items():
            for case in group:
                worker.resume()
                yield case, failures[worker] or worker.reply()
            worker.close()


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], batch: int) -> float:
    """The norm of the difference over that of the expected output, for the worst output and sample."""
    shares = []
    for ours, theirs in zip(outputs, expected, strict=True):
        reference = np.ravel(theirs).astype(np.float64)
        distance = np.linalg.norm(np.reshape(ours, (batch, -1)) - reference, axis=1).max()
        shares.append(distance / (np.linalg.norm(reference) or 1))
    return float(np.max(shares))


def judge(case: Case, outputs: list[np.ndarray], references: dict[tuple[Path, str], list[np.ndarray]]) -> Reply:
    """The error and top classes of a case. Its outputs join `references` if later cases are compared with them."""
    kind, found = case.mode.partition("-")[0], {}
    against = "exact" if kind in ("fast", "half") else "xnnpack"
    if kind != against and (case.path, against) in references:
        found["error"] = relative_error(outputs, references[case.path, against], case.batch)
    if kind in ("exact", "xnnpack") and case.batch == 1:
        references[case.path, kind] = outputs
    if architecture(case.path.stem) in CLASSIFIERS:
        found["top_classes"] = np.unique(np.reshape(outputs[0], (case.batch, -1)).argmax(axis=1)).tolist()
    return found


def choices(name: str, values: Sequence[str], default: str) -> Any:
    def split(context: click.Context, option: click.Parameter, text: str | None) -> list[str] | None:
        if text is None:
            return None
        chosen = [click.Choice(values).convert(word, option, context) for word in text.split(",") if word]
        return [value for value in values if value in chosen]

    return click.option(name, callback=split, help=f"Some of {','.join(values)}.  [default: {default}]")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--device", default="gpu", show_default=True)
@click.option("--models", default="", help="Only files whose names start with one of these, as in resnet,vit.")
@choices("--rows", ROWS, "all on a GPU, else host")
@choices("--precisions", list(COUNTERPARTS), "all on a GPU, else exact")
@choices("--peers", PEERS, "both; '' for none")
@click.option("--mobilenet", type=Path, default=MOBILENET, help="[default: the file from tools.fetch_models]")
@click.option("--jobs", type=click.IntRange(1), default=3 * CORES, help="Processes at once. Each holds a model.")
@click.option(
    "--timeout", default=180.0, show_default=True, help="Seconds for a process to prepare, or to time a case."
)
@click.option("--output", type=Path, help="Write all figures as JSON, after each case.")
@click.option("--chart", type=Path, help="Draw the speed-ups in this PNG file.")
def main(
    folder: Path,
    device: str,
    models: str,
    rows: Sequence[str] | None,
    precisions: Sequence[str] | None,
    peers: Sequence[str] | None,
    mobilenet: Path,
    jobs: int,
    timeout: float,
    output: Path | None,
    chart: Path | None,
) -> None:
    try:
        found = discovery.find(device)
    except Error as error:
        raise click.ClickException(str(error)) from None
    on_gpu, began, scratch = found.kind == "gpu", time.perf_counter(), TemporaryDirectory()
    rows, precisions = (
        rows or (ROWS if on_gpu else ["host"]),
        precisions or (list(COUNTERPARTS) if on_gpu else ["exact"]),
    )
    paths = [path for path in sorted(folder.glob("*.tflite")) if path.name.startswith(tuple(models.split(",")))]
    cases = [case for path in paths for case in model_cases(path, rows, precisions, on_gpu)]
    if not cases and {"device", "batch", "host"} & {*rows}:
        raise click.ClickException(f"{folder} has no model for these rows: `python -m tools.large.build` writes some")
    if "product" in rows:
        (path := Path(scratch.name, f"{report.PRODUCT}.tflite")).write_bytes(product(report.PRODUCT_SIZE))
        cases += [*(Case(path, "tflrun", precision) for precision in precisions), Case(path, "pytorch", "float16")]
    if "mobilenet" in rows:
        cases.append(Case(mobilenet, "tflrun", "exact", report.MOBILENET_BATCH))
    cases = [case for case in cases if case.runner in ("tflrun", *(PEERS if peers is None else peers))]

    def start(group: list[Case]) -> Worker:
        case = group[0]
        if case.runner == "pytorch":
            return Worker(time_pytorch, group, "cuda" if on_gpu else "cpu", timeout=timeout)
        if case.runner == "litert":
            return Worker(time_litert, case, timeout=timeout)
        host_to_host = "host" in rows and case.batch == 1 and case.path in paths
        return Worker(time_tflrun, case, device, host_to_host, timeout=timeout)

    def log(text: str) -> None:
        click.echo(f"{time.perf_counter() - began:5.1f} s  {text}", err=True)

    described = {path.stem: {"quantized": is_quantized(path)} for path in paths}
    figures: report.Figures = {"device": found.name, "precisions": precisions, "models": described, "results": []}
    references: dict[tuple[Path, str], list[np.ndarray]] = {}
    for case, reply in measure(cases, start, jobs, log):
        result = {"model": case.path.stem, "runner": case.runner, "mode": case.mode, "batch": case.batch} | reply
        if outputs := result.pop("outputs", None):
            result |= judge(case, outputs, references)
        figures["results"].append(result)
        log(", ".join(f"{key} {value:.5g}" if type(value) is float else str(value) for key, value in result.items()))
        if output:
            output.write_text(json.dumps(figures | {"summary": report.summary(figures)}, indent=1))
    scratch.cleanup()
    click.echo(report.tables(figures))
    if chart:
        report.draw(figures, chart)
    sys.exit(any("failure" in result for result in figures["results"]))


if __name__ == "__main__":
    main()
