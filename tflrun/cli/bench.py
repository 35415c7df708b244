"""`tflrun bench`."""

import time
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import batch_option, model_options, note, print_json, say
from tflrun.errors import ModelError

_FEEDS = 4


@click.command("bench")
@model_options
@batch_option
@click.option("--runs", type=click.IntRange(1), default=200, show_default=True)
@click.option("--compare", is_flag=True, help="Also time LiteRT: XNNPACK at 1, 4 and 16 threads, and its GPU path.")
def command(
    model: Path, inputs: tuple[Path, ...], seed: int, as_json: bool, runs: int, compare: bool, **options: Any
) -> None:
    """Time the model from host arrays in to host arrays out."""
    from tflrun import profiling
    from tflrun.cli.feed import run_once
    from tflrun.executor import Executor
    from tflrun.samples import caller, median_latency, random_inputs

    start = time.perf_counter()
    interpreter, feed = run_once(model, inputs, seed, **options)
    compile_s = time.perf_counter() - start
    feeds = [feed] if inputs else [random_inputs(interpreter, seed + turn) for turn in range(_FEEDS)]
    latency = median_latency(caller(interpreter), feeds, runs)
    executors = [stage.runner for stage in interpreter._session.stages if isinstance(stage.runner, Executor)]
    figures: dict[str, Any] = {
        "model": str(model),
        "device": interpreter.device_name,
        "latency_us": latency,
        "device_us": float(sum(map(profiling.device_microseconds, executors))),
        "launches": sum(executor.plan.launch_count for executor in executors),
        "compile_s": compile_s,
    }
    if compare:
        peers = _peers(interpreter._model.content, feeds, runs, interpreter._session.device)
        figures |= {"litert": peers, "litert_us": min(peers.values()), "speedup": min(peers.values()) / latency}
    if as_json:
        return print_json(figures)
    say(f"{model.name} on {interpreter.device_name}")
    for key, value in figures.items():
        for name, number in (
            {f"{key} {mode}": us for mode, us in value.items()} if isinstance(value, dict) else {key: value}
        ).items():
            if not isinstance(number, str):
                say(f"{name:20} {round(number, 2):g}")
    return None


def _peers(content: memoryview, feeds: list[Any], runs: int, device: Any) -> dict[str, float]:
    from tflrun import child

    peers = {}
    for mode in child.PEER_MODES:
        if mode.startswith("gpu") and (device is None or device.kind != "gpu"):
            continue
        try:
            peers[mode] = child.latency(content, feeds, mode, runs)
        except ModelError as error:
            if not peers:
                raise
            note(f"No figure for {mode}: {error}")
    return peers
