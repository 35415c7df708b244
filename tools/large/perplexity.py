"""A language model's perplexity on a text, and its greedy tokens, here and in LiteRT on the same file.

python -m tools.large.perplexity model.litertlm text.txt

Both prefill the text's first tokens, as many as the shortest prefill takes, and then score each further token by a
decode step. The greedy tokens follow the same prefix. LiteRT runs its default kernels, with masks made in NumPy.
The exit status is 1 if tflrun's perplexity is over 2% higher, or if a float model gives other tokens.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from tflrun import LanguageModel
from tflrun.language.engine import Engine
from tflrun.language.sampling import LOGITS
from tflrun.language.source import Source

Decoder = Callable[[int, int], np.ndarray]  # from a token and its position to the logits
MARGIN = 0.02


def ours(engine: Engine, prefix: Sequence[int]) -> Decoder:
    engine.restore(engine.schedule(prefix, LOGITS))
    return lambda token, position: engine.run((LOGITS, position, (token,)))


def litert(source: Source, keys: tuple[str, str], prefix: Sequence[int]) -> Decoder:
    """`keys` names the prefill and the decode signature."""
    interpreter = Interpreter(model_content=bytes(source.decoder.content), num_threads=min(os.cpu_count() or 1, 16))
    prefill, decode = map(interpreter.get_signature_runner, keys)
    details = {runner: runner.get_input_details() for runner in (prefill, decode)}
    state = {name: np.zeros(x["shape"], x["dtype"]) for name, x in details[decode].items() if "cache" in name}

    def run(runner: Callable[..., dict[str, np.ndarray]], tokens: Sequence[int], start: int) -> np.ndarray | None:
        end, wanted = start + len(tokens), details[runner]
        given = {"tokens": np.int32([tokens]), "input_pos": np.arange(start, end, dtype=np.int32)}
        given["param_tensor"] = np.int32([[[[start, end, end, 0, 0, 0, 0]]]])
        if mask := wanted.get("mask"):
            visible = np.tri(len(tokens), mask["shape"][-1], start, bool)[None, None]
            given["mask"] = visible if mask["dtype"] is np.bool_ else np.where(visible, 0, -3e4).astype(mask["dtype"])
        if missing := wanted.keys() - given.keys() - state.keys():
            raise click.ClickException(f"this tool cannot give LiteRT the inputs {sorted(missing)}")
        results = runner(**{name: (given | state)[name] for name in wanted})
        state.update({name: x for name, x in results.items() if name in state})
        return results.get("logits")

    run(prefill, prefix, 0)
    return lambda token, position: np.ravel(run(decode, [token], position))


def perplexity(decode: Decoder, ids: Sequence[int], first: int) -> float:
    losses = []
    for position in range(first, len(ids) - 1):
        logits = decode(ids[position], position).astype(np.float64)
        losses.append(np.logaddexp.reduce(logits) - logits[ids[position + 1]])
    return float(np.exp(np.mean(losses)))


def greedy(decode: Decoder, token: int, first: int, count: int) -> list[int]:
    return [token := int(decode(token, position).argmax()) for position in range(first, first + count)]


@click.command(help=__doc__)
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.argument("text", type=click.File(encoding="utf-8-sig"))
@click.option("--tokenizer", type=Path, help="[default: the bundle's]")
@click.option("--device")
@click.option("--precision", type=click.Choice(["exact", "fast"]), default="exact", show_default=True)
@click.option("--tokens", default=1024, show_default=True, help="The most to take from the text.")
@click.option("--greedy", "count", default=64, show_default=True, help="How many greedy tokens to compare.")
def main(path: Path, text, tokenizer: Path | None, device: str | None, precision: str, tokens: int, count: int) -> None:
    model = LanguageModel(path, tokenizer, device=device, precision=precision)
    engine, source = model._engine, model._source
    ids = model.encode(text.read(), raw=True)[: min(tokens, model.context_length)]
    first = min(engine.signatures.prefills)
    if len(ids) < first + 2:
        raise click.ClickException(f"the text has {len(ids)} tokens, and the prefill alone takes {first}")
    keys, prefix = (engine.signatures.prefills[first].key, engine.signatures.decode.key), ids[:first]
    here, there = (perplexity(decode, ids, first) for decode in (ours(engine, prefix), litert(source, keys, prefix)))
    found = list(model.generate_tokens(ids[: first + 1], count, stop=[]))
    expected = greedy(litert(source, keys, prefix), ids[first], first, len(found))
    equal = next((i for i, (a, b) in enumerate(zip(found, expected)) if a != b), len(found))
    figures = {"model": path.name, "device": model.device_name, "scored_tokens": len(ids) - first - 1}
    figures |= {"perplexity": here, "litert_perplexity": there, "greedy_tokens": len(found), "equal_to_litert": equal}
    click.echo(json.dumps(figures))
    quantized = any(x.quantization for x in engine.signatures.decode.graph.operands.values())
    sys.exit(not here <= there * (1 + MARGIN) or (equal < len(found) and not quantized))


if __name__ == "__main__":
    main()
