"""A language model's perplexity on a text, and its greedy tokens, here and in LiteRT on the same file.

python -m tools.large.perplexity model.litertlm text.txt

The text is cut into windows of the context's length. Both prefill a window's first tokens, as many as the shortest
prefill takes, and then score each further token by a decode step. The greedy tokens follow the first of those prefixes.
LiteRT runs its default kernels, with masks made in NumPy.
With --reference, the text's tokens and LiteRT's results are kept in a file, from which later runs read them without
LiteRT or a tokeniser. The exit status is 1 if tflrun's perplexity is over 2% higher, or if a float model gives
other tokens.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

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
    from ai_edge_litert.interpreter import Interpreter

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


def losses(prefilled: Callable[[Sequence[int]], Decoder], ids: Sequence[int], first: int, context: int) -> list[float]:
    """The negative log-likelihood of each scored token."""
    found = []
    for window in (ids[start : start + context] for start in range(0, len(ids) - first - 1, context)):
        decode = prefilled(window[:first])
        for position in range(first, len(window) - 1):
            logits = decode(window[position], position).astype(np.float64)
            found.append(float(np.logaddexp.reduce(logits) - logits[window[position + 1]]))
    return found


def greedy(decode: Decoder, token: int, first: int, count: int) -> list[int]:
    return [token := int(decode(token, position).argmax()) for position in range(first, first + count)]


def litert_results(model: LanguageModel, text: str, tokens: int, count: int) -> dict[str, Any]:
    signatures, source = model._engine.signatures, model._source
    ids, first = model.encode(text, raw=True)[:tokens], min(signatures.prefills)
    if len(ids) < first + 2:
        raise click.ClickException(f"the text has {len(ids)} tokens, and the prefill alone takes {first}")
    keys, count = (signatures.prefills[first].key, signatures.decode.key), min(count, model.context_length - first)
    return {
        "ids": ids,
        "losses": losses(partial(litert, source, keys), ids, first, model.context_length),
        "greedy": greedy(litert(source, keys, ids[:first]), ids[first], first, count),
    }


@click.command(help=__doc__)
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.argument("text", type=click.File(encoding="utf-8-sig"))
@click.option("--tokenizer", type=Path, help="[default: the bundle's]")
@click.option("--device")
@click.option("--precision", type=click.Choice(["exact", "fast", "half"]), default="exact", show_default=True)
@click.option("--tokens", default=4096, show_default=True, help="The most to take from the text.")
@click.option("--greedy", "count", default=64, show_default=True, help="How many greedy tokens to compare.")
@click.option("--reference", type=Path, help="A JSON file of LiteRT's results; written if it is not there.")
def main(path: Path, text, tokens: int, count: int, reference: Path | None, **keywords: Any) -> None:
    model, text = LanguageModel(path, **keywords), text.read()
    subject = hashlib.sha256(model._source.content)
    subject.update(json.dumps([text, tokens, count]).encode())
    if reference and reference.exists():
        if (theirs := json.loads(reference.read_text()))["subject"] != subject.hexdigest():
            raise click.ClickException(f"{reference} is for another model, text, --tokens or --greedy")
    else:
        theirs = litert_results(model, text, tokens, count) | {"subject": subject.hexdigest()}
        if reference:
            reference.write_text(json.dumps(theirs))
    engine, ids, expected = model._engine, theirs["ids"], theirs["greedy"]
    first = min(engine.signatures.prefills)
    both = np.array([losses(partial(ours, engine), ids, first, model.context_length), theirs["losses"]])
    (here, there), scored = np.exp(both.mean(axis=1)).tolist(), both.shape[1]
    found = list(model.generate_tokens(ids[: first + 1], len(expected), stop=[]))
    equal = next((i for i, (a, b) in enumerate(zip(found, expected)) if a != b), len(found))
    figures = {"model": path.name, "device": model.device_name, "scored_tokens": scored}
    figures |= {"perplexity": here, "litert_perplexity": there}
    figures["standard_error_of_ratio"] = float(np.std(both[0] - both[1]) / np.sqrt(scored))
    figures |= {"greedy_tokens": len(found), "equal_to_litert": equal}
    click.echo(json.dumps(figures))
    quantized = any(x.quantization for x in engine.signatures.decode.graph.operands.values())
    sys.exit(not here <= there * (1 + MARGIN) or (equal < len(found) and not quantized))


if __name__ == "__main__":
    main()
