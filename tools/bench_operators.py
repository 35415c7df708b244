"""Bytes read plus written per second by the headline operators, beside their peers in the same run.

python -m tools.bench_operators --device gpu    # beside a copy kernel and PyTorch
python -m tools.bench_operators --device cpu    # beside LiteRT at its best thread count
"""

import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import click
import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from tflrun import functional
from tflrun.functional import BatchToSpace, Resize, SpaceToBatch, Split
from tflrun.opencl import discovery
from tflrun.perf.timing import median_latency
from tools.builder import Builder, Tensor, const

SHAPES = ((8, 256, 256, 64), (8, 1024, 1024, 3), (8, 512, 512, 21))
OPERATIONS = ("bilinear", "nearest", "space to batch", "batch to space")
BLOCK, PADDINGS = (2, 2), ((2, 2), (2, 2))
SERIES = 200
ROTATED_BYTES = 400 << 20  # repeats go round this much memory, so that they do not measure the GPU's cache


@dataclass(frozen=True)
class Case:
    operation: str
    shape: tuple
    dtype: str
    ratio: float = 2
    layout: str = "NHWC"

    def __str__(self):
        ratio = f" x{self.ratio:g}" if self.operation in ("bilinear", "nearest", "area") else ""
        return f"{self.operation}{ratio} {self.dtype}{list(self.shape)} {self.layout}"

    @property
    def size(self):
        return [round(n * self.ratio) for n in (self.shape[1:3] if self.layout == "NHWC" else self.shape[2:])]

    def kernel(self):
        if self.operation == "space to batch":
            return SpaceToBatch(self.shape, self.dtype, BLOCK, PADDINGS, layout=self.layout)
        if self.operation == "batch to space":
            return BatchToSpace(self.shape, self.dtype, BLOCK, layout=self.layout)
        if self.operation == "split":
            return Split(self.shape, self.dtype, [self.shape[3] // 2, -1], 3)
        centres = self.operation == "bilinear"
        return Resize(
            self.shape, self.dtype, self.size, method=self.operation, half_pixel_centers=centres, layout=self.layout
        )

    def call(self, queue):
        """The public function, as `f(x, out)`. `split` gives views, so its copying form is a kernel object."""
        size, layout, method, centres = self.size, self.layout, self.operation, self.operation == "bilinear"
        if self.operation == "space to batch":
            return lambda x, out: functional.space_to_batch(x, BLOCK, PADDINGS, layout=layout, out=out)
        if self.operation == "batch to space":
            return lambda x, out: functional.batch_to_space(x, BLOCK, layout=layout, out=out)
        if self.operation == "split":
            configured = self.kernel().configure(queue)
            return lambda x, out: configured.run(x, out=out)
        return lambda x, out: functional.resize(
            x, size, method=method, half_pixel_centers=centres, layout=layout, out=out
        )

    @property
    def bytes(self):
        read, written = math.prod(self.shape), sum(map(math.prod, self.kernel().output_shapes))
        return ((min(read, written) if self.operation == "nearest" else read) + written) * np.dtype(self.dtype).itemsize

    def data(self):
        return np.resize(np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8).astype(self.dtype), self.shape)


MAIN = [Case(op, shape, dtype) for op in OPERATIONS for dtype in ("float32", "uint8") for shape in SHAPES]
EXTRA = [
    case
    for dtype in ("float32", "uint8")
    for shape in SHAPES[:2]
    for case in (
        *(Case(op, shape, dtype, ratio) for op in OPERATIONS[:2] for ratio in (0.5, 1.37)),
        Case("area", shape, dtype, 0.5),
        *(Case(op, (shape[0], shape[3], *shape[1:3]), dtype, layout="NCHW") for op in OPERATIONS),
        Case("split", shape, dtype),
    )
]


def back_to_back(queue, launch):
    """Median seconds of a call in a series, from an idle queue to an idle queue. A slow host counts too."""
    times = []
    for _ in range(5):
        queue.finish()
        start = time.perf_counter()
        for iteration in range(SERIES):
            launch(iteration)
        queue.finish()
        times.append((time.perf_counter() - start) / SERIES)
    return median(times)


def ours(case, queue, on_gpu):
    """Median seconds. On a CPU they include the launch and the wait."""
    call, first = case.call(queue), cla.to_device(queue, case.data())
    inputs = [first, *(first.copy() for _ in range(ROTATED_BYTES // case.bytes if on_gpu else 0))]
    pairs = [(x, call(x, None)) for x in inputs]
    for x in inputs:
        x.finish()

    def launch(iteration):
        call(*pairs[iteration % len(pairs)])

    if on_gpu:
        return back_to_back(queue, launch)
    return median_latency(lambda _: (launch(0), queue.finish()), [()], 30) / 1e6


def host_time(queue):
    """Seconds that a repeated call of `resize` keeps its caller: the median over series that start on an idle queue."""
    case, times = Case("bilinear", (1, 16, 16, 3), "uint8"), []
    call, x = case.call(queue), cla.to_device(queue, case.data())
    out = call(x, None)
    for _ in range(50):
        queue.finish()
        start = time.perf_counter()
        for _ in range(SERIES):
            call(x, out)
        times.append((time.perf_counter() - start) / SERIES)
    queue.finish()
    return median(times)


def copy_rate(queue):
    source = "kernel void copy(const global uint4* a, global uint4* b) { b[get_global_id(0)] = a[get_global_id(0)]; }"
    kernel, size = cl.Kernel(cl.Program(queue.context, source).build(), "copy"), 1 << 28
    a = cla.to_device(queue, Case("copy", (size,), "uint8").data())
    b = cla.empty_like(a)
    return 2 * size / back_to_back(queue, lambda _: kernel(queue, (size // 16,), (256,), a.data, b.data))


def pytorch(case):
    """Median seconds in a CUDA graph, or None if PyTorch lacks the case."""
    import torch

    first = torch.from_numpy(case.data()).cuda()
    inputs = [first.clone() for _ in range(1 + ROTATED_BYTES // case.bytes)]

    def run(x):
        n, h, w, c = x.shape
        if case.operation == "space to batch":
            padded = torch.nn.functional.pad(x, (0, 0, 2, 2, 2, 2))
            return padded.view(n, h // 2 + 2, 2, w // 2 + 2, 2, c).permute(2, 4, 0, 1, 3, 5).contiguous()
        if case.operation == "batch to space":
            return x.view(2, 2, n // 4, h, w, c).permute(2, 3, 0, 4, 1, 5).contiguous()
        return torch.nn.functional.interpolate(x.permute(0, 3, 1, 2), case.size, mode=case.operation)

    try:
        run(first)
    except (NotImplementedError, RuntimeError):
        return None
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        results = [run(x) for x in inputs]
    for _ in range(15):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end) / 1000 / len(results))
    return median(times)


def litert(case):
    """Median seconds of `invoke` alone at the best of 1, 4 and 16 threads."""
    from ai_edge_litert.interpreter import Interpreter

    builder = Builder()
    x = builder.input(Tensor(case.dtype, case.shape, 1.0 if case.dtype == "uint8" else None))
    out = builder.specs[x].like(shape=case.kernel().output_shape)
    if case.operation == "space to batch":
        y = builder.op("SPACE_TO_BATCH_ND", [x, const(BLOCK), const(PADDINGS)], out)
    elif case.operation == "batch to space":
        y = builder.op("BATCH_TO_SPACE_ND", [x, const(BLOCK), const([[0, 0], [0, 0]])], out)
    elif case.operation == "nearest":
        y = builder.op("RESIZE_NEAREST_NEIGHBOR", [x, const(case.size)], out)
    else:
        y = builder.op("RESIZE_BILINEAR", [x, const(case.size)], out, half_pixel_centers=True)
    content, medians = builder.finish(y), []
    for threads in (1, 4, 16):
        interpreter, times = Interpreter(model_content=content, num_threads=threads), []
        interpreter.allocate_tensors()
        interpreter.set_tensor(x, case.data())
        while len(times) < 5 or (len(times) < 30 and sum(times) < 0.1):
            start = time.perf_counter()
            interpreter.invoke()
            times.append(time.perf_counter() - start)
        medians.append(median(times[1:]))
        del interpreter
    return min(medians)


def with_batch(case, batch):
    return Case(case.operation, (batch, *case.shape[1:]), case.dtype)


def on_gpu(queue, peers, extras):
    copy, rows = copy_rate(queue), []
    click.echo(f"copy kernel: {copy / 1e9:.0f} GB/s\n")
    click.echo("| Case | GB/s | of copy | PyTorch GB/s | GB/s at 10 times the size |\n|---|---|---|---|---|")
    for case in MAIN + (EXTRA if extras else []):
        rate, main = case.bytes / ours(case, queue, True), case in MAIN
        peer = peers and main and pytorch(case)
        larger = with_batch(case, 80)
        scaled = extras and main and larger.bytes / ours(larger, queue, True)
        rows.append(
            {
                "case": str(case),
                "rate": rate,
                "share": rate / copy,
                "pytorch": peer and case.bytes / peer,
                "scaled": scaled,
            }
        )
        others = (f"{value / 1e9:.0f}" if value else "" for value in (rows[-1]["pytorch"], scaled))
        click.echo(f"| {case} | {rate / 1e9:.0f} | {rate / copy:.0%} | {' | '.join(others)} |")
    shares = [row["share"] for row in rows[: len(MAIN)]]
    click.echo(
        f"\nThe 24 cases: geometric mean {geometric_mean(shares):.0%} of the copy kernel, least {min(shares):.0%}"
    )
    return rows


def on_cpu(queue, peers):
    click.echo("| Case | tflrun µs | LiteRT µs | Speed-up |\n|---|---|---|---|")
    rows = []
    for case in (with_batch(case, 4 if case.operation == "batch to space" else 1) for case in MAIN):
        mine, peer = ours(case, queue, False), litert(case) if peers else math.nan
        rows.append({"case": str(case), "seconds": mine, "litert": peer})
        click.echo(f"| {case} | {mine * 1e6:.0f} | {peer * 1e6:.0f} | {peer / mine:.1f} |")
    return rows


@click.command(help=__doc__)
@click.option("--device", default="gpu")
@click.option("--peers/--no-peers", default=True)
@click.option("--extras/--no-extras", default=True, help="Other ratios, NCHW, split and 10 times the size.")
@click.option("--output", type=Path, help="Also write the figures as JSON.")
def main(device, peers, extras, output):
    found = discovery.find(device)
    click.echo(found.name)
    queue = found.queue()
    host = host_time(queue)
    click.echo(f"host time of a repeated call: {host * 1e6:.1f} µs")
    rows = on_gpu(queue, peers, extras) if found.kind == "gpu" else on_cpu(queue, peers)
    if output:
        output.write_text(json.dumps({"device": found.name, "host_seconds": host, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
