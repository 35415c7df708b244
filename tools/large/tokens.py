"""Language models: decoding after a prompt of 512 tokens, and the first token, beside PyTorch and LiteRT-LM.

python -m tools.large.tokens smollm2_q8.litertlm llama_1b_q8.litertlm --output figures.json

tflrun is timed through `generate_tokens`, by the caller's clock. A file whose name starts with smollm2 or llama_1b is
compared with that architecture in PyTorch: bfloat16, merged projections, as CUDA graphs with no transfers, and four
prefills of 128 for the first token. A bundle is compared with LiteRT-LM's own benchmark, which needs the package
litert-lm-api. The share of bandwidth is the bytes of the matrices that a token reads, over its time and over the rate
of a copy on the device. A peer that is not installed is left out. The exit status is 1 if tflrun failed.
"""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click

from tflrun import LanguageModel
from tflrun.compiler.passes.support import reachable
from tflrun.language import signatures, source
from tflrun.language.speed import rates
from tflrun.opencl import discovery
from tflrun.perf import roofline
from tools.large.report import table
from tools.large.runners import microseconds
from tools.large.worker import Reply, Worker

PROMPT, DECODED, PREFILL = 512, 128, 128
SHAPES = {  # layers, width, heads, heads of keys and values, the feed-forward width, and the vocabulary
    "smollm2": (30, 576, 9, 3, 1536, 49152),
    "llama_1b": (16, 2048, 32, 8, 8192, 128256),
}
PEERS = {"pytorch": "torch", "litert-lm-gpu": "litert_lm", "litert-lm-cpu": "litert_lm"}  # and their modules


def matrix_bytes(path: Path) -> int:
    """Of the weights and scales of a decode step's products. A table of embeddings counts only if it is one of them."""
    graphs = reachable(signatures.find(source.read(path)).decode.graph, set())
    operators = (op for graph in graphs for op in graph.operators)
    read = [x for op in operators if op.name in ("FULLY_CONNECTED", "BATCH_MATMUL", "DEQUANTIZE") for x in op.inputs]
    arrays = [y for x in read if x.is_constant for y in (x.stored, x.quantization and x.quantization.scales)]
    return sum({x.ctypes.data: x.nbytes for x in arrays if x is not None}.values())


def time_tflrun(path: Path, device: str, precision: str, runs: int) -> Iterator[Reply]:
    model = LanguageModel(path, device=device, precision=precision)
    compile_s = rates(model, PROMPT, 1, 1)["compile_s"]
    size = matrix_bytes(path)
    yield {}
    figures = rates(model, PROMPT, DECODED, runs) | {"compile_s": compile_s, "matrix_bytes": size}
    bandwidth = roofline.measure(discovery.find(device)).bytes * 1e6
    yield figures | {"bandwidth": bandwidth, "bandwidth_share": size * figures["decode_tokens_per_s"] / bandwidth}


def _llama_step(name: str, count: int, device: str) -> Callable[[], Any]:
    """From the embeddings of `count` tokens at the end of a cache of PROMPT to the next token."""
    import torch
    from torch.nn import functional

    layers, width, heads, shared, hidden, vocabulary = SHAPES[name]
    depth = width // heads

    def random(*shape: int) -> Any:
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02)

    shapes = (width + 2 * shared * depth, width), (width, width), (2 * hidden, width), (width, hidden)
    stack = [[random(*x) for x in (*shapes, *[(1, shared, PROMPT, depth)] * 2)] for _ in range(layers)]
    embedded, head, gain = random(count, width), random(vocabulary, width), random(width)
    cosines, sines = random(count, depth), random(count, depth)

    def project(x: Any, matrix: Any) -> Any:
        return functional.rms_norm(x, [width], gain) @ matrix.T

    def step() -> Any:
        x = embedded
        for attend, merge, widen, narrow, keys, values in stack:
            turned, fresh = project(x, attend).view(count, -1, depth).transpose(0, 1).split([heads + shared, shared])
            turned = (turned * cosines).addcmul(turned.roll(depth // 2, 2), sines)
            keys[0, :, PROMPT - count :], values[0, :, PROMPT - count :] = turned[heads:], fresh
            queries = turned[:heads].unsqueeze(0).contiguous()
            mixed = functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
            x = x.addmm(mixed.transpose(1, 2).reshape(count, width), merge.T)
            gate, signal = project(x, widen).split(hidden, 1)
            x = x.addmm(functional.silu(gate) * signal, narrow.T)
        return project(x[-1:], head).argmax()

    step(), step()
    if device == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), torch.cuda.synchronize(), step)  # `step` keeps the weights alive


def time_pytorch(name: str, device: str) -> Iterator[Reply]:
    decode, prefill = (_llama_step(name, count, device) for count in (1, PREFILL))
    yield {}
    yield {
        "decode_tokens_per_s": 1e6 / microseconds(decode),
        "first_token_us": PROMPT // PREFILL * microseconds(prefill),
    }


def time_litert_lm(path: Path, on_gpu: bool) -> Iterator[Reply]:
    import litert_lm

    backend = litert_lm.Backend.GPU() if on_gpu else litert_lm.Backend.CPU(thread_count=min(os.cpu_count() or 1, 16))
    options = {"prefill_tokens": PROMPT, "decode_tokens": DECODED, "cache_dir": ":nocache"}
    yield {}
    found = litert_lm.Benchmark(str(path), backend=backend, **options).run()
    yield {
        "decode_tokens_per_s": found.last_decode_tokens_per_second,
        "first_token_us": found.time_to_first_token_in_second * 1e6,
    }


def _architecture(path: Path) -> str | None:
    return next((name for name in SHAPES if path.name.startswith(name)), None)


def _tables(paths: Sequence[Path], results: dict[str, dict[str, Reply]]) -> str:
    rows, speedups = [], dict[str, float]()
    for path in paths:
        torch = results.get(_architecture(path) or "", {}).get("pytorch", {})
        for runner, x in {**results[path.name], **({"pytorch": torch} if torch else {})}.items():
            if "failure" in x:
                rows.append([path.name, runner, x["failure"], "", "", "", ""])
                continue
            rate, first = x["decode_tokens_per_s"], x["first_token_us"]
            ratios = rate / torch.get("decode_tokens_per_s", math.nan), torch.get("first_token_us", math.nan) / first
            faster = ["" if math.isnan(ratio) else f"{ratio:.2f}" for ratio in ratios]
            share = f"{x['bandwidth_share']:.0%}" if "bandwidth_share" in x else ""
            rows.append([path.name, runner, f"{rate:,.1f}", faster[0], share, f"{first / 1e3:,.2f}", faster[1]])
            if runner == "tflrun" and faster[0]:
                speedups.setdefault(_architecture(path) or "", ratios[0])
    header = ["Model", "Runner", "Tokens/s", "Over PyTorch", "Of bandwidth", "First token, ms", "Sooner than PyTorch"]
    text = table(f"After a prompt of {PROMPT} tokens", header, rows)
    mean = f"{geometric_mean(speedups.values()):.2f}" if speedups else "unknown"
    return f"{text}\nDecoding over PyTorch, geometric mean of each architecture's first file: {mean}"


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--device", default="gpu", show_default=True)
@click.option("--precision", type=click.Choice(["exact", "fast"]), default="exact", show_default=True)
@click.option("--peers", default=",".join(PEERS), show_default=True, help="'' for none.")
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True, help="Prompts for each model.")
@click.option("--timeout", default=120.0, show_default=True, help="Seconds for a process to prepare, or to be timed.")
@click.option("--output", type=Path, help="Write all figures as JSON, after each case.")
def main(
    paths: Sequence[Path], device: str, precision: str, peers: str, runs: int, timeout: float, output: Path | None
) -> None:
    found, wanted = discovery.find(device), []
    for peer in filter(None, peers.split(",")):
        if find_spec(PEERS[click.Choice(PEERS)(peer)]):
            wanted.append(peer)
        else:
            click.echo(f"{peer} is left out: {PEERS[peer]} is not installed", err=True)
    cases: dict[tuple[str, str], Any] = {(x.name, "tflrun"): (time_tflrun, x, device, precision, runs) for x in paths}
    for name in filter(None, map(_architecture, paths)):
        cases[name, "pytorch"] = time_pytorch, name, "cuda" if found.kind == "gpu" else "cpu"
    for path in (path for path in paths if path.suffix == ".litertlm"):
        cases |= {(path.name, f"litert-lm-{x}"): (time_litert_lm, path, x == "gpu") for x in ("gpu", "cpu")}
    workers = {key: Worker(*case, timeout=timeout) for key, case in cases.items() if key[1] in ("tflrun", *wanted)}
    prepared, results = [worker.reply() for worker in workers.values()], dict[str, dict[str, Reply]]()
    for ((name, runner), worker), failed in zip(workers.items(), prepared):  # one at a time, while the others sleep
        worker.resume()
        results.setdefault(name, {})[runner] = reply = failed or worker.reply()
        worker.close()
        click.echo(f"{name}, {runner}: {reply}", err=True)
        if output:
            output.write_text(json.dumps({"device": found.name, "precision": precision, "results": results}, indent=1))
    click.echo(f"{found.name}, {precision}\n{_tables(paths, results)}")
    sys.exit(any("failure" in results[path.name]["tflrun"] for path in paths))


if __name__ == "__main__":
    main()
