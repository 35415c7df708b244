"""Latency of the ten benchmark models, host array in to host array out, beside LiteRT's best in the same run.

python -m tools.bench_models FOLDER --device gpu --batches --coverage FOLDER --chart docs/latency.png
"""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

import click
import numpy as np
import pyopencl.array as cla

from tflrun import Error, Interpreter, UnsupportedError
from tflrun.opencl import discovery
from tflrun.perf import profile, roofline
from tflrun.perf.timing import caller, median_latency
from tflrun.verify import litert_process
from tflrun.verify.random_inputs import random_inputs

RUNS = 200
BATCH = 64


def allocated(path, device, **options):
    interpreter = Interpreter(path, device=device, **options)
    interpreter.allocate_tensors()
    return interpreter


def peers(path, feeds, on_gpu):
    """LiteRT's slowest modes take up to 75 ms a run, so a short trial picks the two that get the full count."""
    times = {}
    for mode in litert_process.PEER_MODES if on_gpu else litert_process.PEER_MODES[:3]:
        try:
            times[mode] = litert_process.latency(path.read_bytes(), feeds, mode, 15)
        except Error as error:
            click.echo(f"{path.name}: no figure for {mode}: {error}", err=True)
    for mode in sorted(times, key=times.get)[:2]:
        times[mode] = litert_process.latency(path.read_bytes(), feeds, mode, RUNS)
    return times


def measure(path, device, ceilings):
    interpreter = allocated(path, device)
    feeds, executor = (
        [random_inputs(interpreter, seed) for seed in range(4)],
        interpreter.open_model.session(0).first.executor,
    )
    row = {
        "model": path.stem,
        "latency_us": median_latency(caller(interpreter), feeds, RUNS),
        "device_us": profile.device_microseconds(executor),
        "steps": len(executor.plan.specs),
        "launches": executor.plan.launch_count,
        "floor_us": asdict(floor := roofline.floor(executor.plan.with_steps(), device, ceilings))
        | {"total": floor.total},
        "litert": peers(path, feeds, device.kind == "gpu"),
    }
    row["speedup"] = min(row["litert"].values()) / row["latency_us"]
    if device.caps.mma and feeds[0][0].dtype == np.float32:
        fast, exact = caller(allocated(path, device, precision="fast")), caller(interpreter)
        row["fast_us"] = median_latency(fast, feeds, RUNS)
        row["fast_error"] = max(
            float(np.abs(a - b).max() / np.abs(b).max()) for a, b in zip(fast(feeds[0]), exact(feeds[0]))
        )
    return row


def further(folder, device):
    """Latency alone, since these models may have state, several stages or shapes that depend on data."""
    click.echo("\n| Model | tflrun µs | LiteRT's best µs | Speed-up |\n|---|---|---|---|")
    for path in sorted(folder.glob("*.tflite")):
        try:
            interpreter = allocated(path, device)
        except UnsupportedError as error:
            click.echo(f"{path.name}: {error}", err=True)
            continue
        feeds = [random_inputs(interpreter, seed) for seed in range(4)]
        ours, theirs = median_latency(caller(interpreter), feeds, RUNS), peers(path, feeds, device.kind == "gpu")
        mode = min(theirs, key=theirs.get)
        click.echo(f"| {path.stem} | {ours:.0f} | {theirs[mode]:.0f} ({mode}) | {theirs[mode] / ours:.2f} |")
        yield {"model": path.stem, "latency_us": ours, "litert": theirs}


def pytorch(batch, dtype):
    """Microseconds for torchvision's MobileNetV2, batch norms folded, as a CUDA graph without transfers."""
    import torch
    import torchvision
    from torch.fx.experimental.optimization import fuse

    torch.backends.cudnn.benchmark = True
    best = np.inf
    for layout in (torch.contiguous_format, torch.channels_last):
        model = fuse(torchvision.models.mobilenet_v2().eval()).to("cuda", getattr(torch, dtype), memory_format=layout)
        x, graph = (
            torch.rand(batch, 3, 224, 224).to("cuda", getattr(torch, dtype), memory_format=layout),
            torch.cuda.CUDAGraph(),
        )
        with torch.no_grad():
            model(x)
            with torch.cuda.graph(graph):
                model(x)
        best = min(best, median_latency(lambda _, graph=graph: (graph.replay(), torch.cuda.synchronize()), [()], RUNS))
    return best


def batches(path, device):
    """Images a second."""
    interpreter = allocated(path, device, batch_size=BATCH)
    feeds = [random_inputs(interpreter, seed) for seed in range(4)]
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    queue = device.queue()

    def on_device(feed):
        interpreter.set_tensor(source["index"], feed[0])
        interpreter.invoke()
        interpreter.get_device_tensor(result["index"]).finish()

    times = {
        "with_transfers": median_latency(caller(interpreter), feeds, RUNS),
        "on_device": median_latency(on_device, [[cla.to_device(queue, feed[0])] for feed in feeds], RUNS),
        "pytorch_float16": pytorch(BATCH, "float16"),
    }
    return {name: BATCH / us * 1e6 for name, us in times.items()} | {
        "pytorch_batch_1_us": min(pytorch(1, t) for t in ("float16", "float32"))
    }


def draw(figures, path):
    from matplotlib.figure import Figure

    rows, figure = (
        sorted(figures["models"], key=lambda row: row["speedup"]),
        Figure(figsize=(8, 4.4), layout="constrained"),
    )
    axes, places = figure.subplots(), np.arange(len(rows))
    axes.barh(
        places + 0.2, [min(row["litert"].values()) for row in rows], 0.4, label="LiteRT at its best", color="#b0b7bf"
    )
    bars = axes.barh(places - 0.2, [row["latency_us"] for row in rows], 0.4, label="tflrun", color="#1f6fd0")
    axes.bar_label(bars, [f"{row['speedup']:.1f} times faster" for row in rows], padding=3, fontsize=8)
    axes.set_yticks(places, [row["model"] for row in rows], fontsize=9)
    axes.set(xscale="log", xlim=(30, None), xlabel="µs from host array in to host array out", title=figures["device"])
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--device", default="gpu")
@click.option("--batches", "with_batches", is_flag=True, help="Also time MobileNetV2 at batch 64, beside PyTorch.")
@click.option("--coverage", type=Path, help="A folder of further models, for a second table.")
@click.option("--output", type=Path, help="Write all figures as JSON.")
@click.option("--chart", type=Path, help="Draw the latencies in this PNG file.")
def main(folder, device, with_batches, coverage, output, chart):
    found, paths = discovery.find(device), sorted(folder.glob("*.tflite"))
    figures, ceilings = {"device": found.name, "models": []}, roofline.measure(found)
    click.echo(f"{found.name}, {ceilings}\n")
    click.echo("| Model | tflrun µs | LiteRT's best µs | Speed-up | Floor µs |\n|---|---|---|---|---|")
    for path in paths:
        row = measure(path, found, ceilings)
        figures["models"].append(row)
        mode = min(row["litert"], key=row["litert"].get)
        extra = "".join(f" {key} {row[key]:.3g}" for key in ("fast_us", "fast_error") if key in row)
        cells = (
            row["model"],
            f"{row['latency_us']:.0f}",
            f"{row['litert'][mode]:.0f} ({mode})",
            f"{row['speedup']:.2f}",
            f"{row['floor_us']['total']:.0f}",
        )
        click.echo(f"| {' | '.join(cells)} |{extra}")
    figures["speedup"] = geometric_mean(row["speedup"] for row in figures["models"])
    click.echo(f"\nGeometric mean of the speed-ups: {figures['speedup']:.2f}")
    try:
        if coverage:
            figures["coverage"] = list(further(coverage, found))
        if with_batches:
            figures["batches"] = batches(next(path for path in paths if path.name.startswith("mobilenet_v2")), found)
            click.echo(", ".join(f"{name} {value:.0f}" for name, value in figures["batches"].items()))
    finally:  # the figures so far are kept if PyTorch fails
        if output:
            output.write_text(json.dumps(figures, indent=1))
        if chart:
            draw(figures, chart)


if __name__ == "__main__":
    main()
