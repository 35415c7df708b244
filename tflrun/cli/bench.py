"""`tflrun bench`."""

import time
from pathlib import Path
from typing import Any

import click

from tflrun.cli.common import note, plan_options, print_json, say
from tflrun.errors import Error, InputError, ModelError, UnsupportedError

_FEEDS, _PROMPTS = 4, 3


@click.command("bench")
@plan_options
@click.option("--runs", type=click.IntRange(1), default=200, show_default=True)
@click.option("--compare", is_flag=True, help="Also time LiteRT: XNNPACK at 1, 4 and 16 threads, and its GPU path.")
def command(model: Path, as_json: bool, runs: int, compare: bool, **options: Any) -> None:
    """Time the model from host arrays in to host arrays out.

    A language model also gets its rates for a prompt of 512 tokens and 128 further ones.
    """
    if compare and options["signature"] is not None:
        raise InputError("--compare times only the main graph: leave out --signature")
    whole = not (options["signature"] or options["batch_size"])
    try:
        figures, generates = _latency(model, runs, compare, options)
    except (ModelError, UnsupportedError):  # `LanguageModel` also takes several models, and one more operator
        if compare or options["inputs"] or not whole or not _is_language_model(model):
            raise
        figures = _token_rates(model, runs, options)
    else:
        if generates and whole:
            try:
                figures = figures | _token_rates(model, runs, options) | figures
            except UnsupportedError as error:
                note(f"No rates of tokens: {error}")
    if as_json:
        return print_json(figures)
    say(f"{model.name} on {figures['device']}")
    for key, value in figures.items():
        if key == "litert":
            for mode, microseconds in value.items():
                say(f"{'litert ' + mode:20} {_rounded(microseconds)}")
        elif not isinstance(value, str):
            say(f"{key:20} {_rounded(value)}")
    return None


def _latency(model: Path, runs: int, compare: bool, options: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The figures of one graph, and whether it is a language model's."""
    from tflrun.cli.feed import Request
    from tflrun.language.signatures import is_language_model
    from tflrun.perf import profile
    from tflrun.perf.timing import caller, median_latency

    start = time.perf_counter()
    request = Request(model, **options)
    feeds, interpreter = [request.run_once()], request.model.interpreter
    compile_s = time.perf_counter() - start
    executors = request.executors()
    if not request.files:
        feeds += map(request.random, range(1, _FEEDS))
    latency = median_latency(caller(interpreter) if options["signature"] is None else request.model.run, feeds, runs)
    figures: dict[str, Any] = {
        "model": str(model),
        "device": interpreter.device_name,
        "latency_us": latency,
        "device_us": float(sum(map(profile.device_microseconds, executors))),
        "launches": sum(executor.plan.launch_count for executor in executors),
        "compile_s": compile_s,
    }
    if compare:
        peers = _peers(interpreter.open_model.model.content, feeds, runs, request.session.device)
        figures |= {"litert": peers, "litert_us": min(peers.values()), "speedup": min(peers.values()) / latency}
    generates = is_language_model(interpreter.open_model.model)
    interpreter.close()
    return figures, generates


def _is_language_model(path: Path) -> bool:
    from tflrun.language import signatures, source

    try:
        return signatures.is_language_model(source.read(path).decoder)
    except Error:
        return False


def _token_rates(path: Path, runs: int, options: dict[str, Any]) -> dict[str, Any]:
    from tflrun.language.model import LanguageModel
    from tflrun.language.speed import rates

    with LanguageModel(path, **{key: options[key] for key in ("device", "kernels", "precision")}) as model:
        return {"model": str(path), "device": model.device_name} | rates(model, 512, 128, min(runs, _PROMPTS))


def _rounded(number: float) -> str:
    return format(number, ",.0f" if number >= 100 else ".3g")


def _peers(content: memoryview, feeds: list[Any], runs: int, device: Any) -> dict[str, float]:
    from tflrun.verify import litert_process

    peers = {}
    for mode in litert_process.PEER_MODES:
        if mode.startswith("gpu") and (device is None or device.kind != "gpu"):
            continue
        try:
            peers[mode] = litert_process.latency(content, feeds, mode, runs)
        except ModelError as error:
            if not peers:
                raise
            note(f"No figure for {mode}: {error}")
    return peers
