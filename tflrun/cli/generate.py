"""`tflrun generate` and `tflrun chat`."""

import logging
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from tflrun.cli.common import (
    device_options,
    json_option,
    note,
    open_device_early,
    print_json,
    printable,
    survived_interrupts,
    together,
)
from tflrun.errors import InputError

if TYPE_CHECKING:
    from tflrun.language.model import LanguageModel

_options = together(
    click.argument("model", type=click.Path(path_type=Path)),
    click.option(
        "--tokenizer",
        type=click.Path(path_type=Path),
        help="tokenizer.json, a SentencePiece model, or their folder. [default: the bundle's]",
    ),
    click.option("--system", help="A system message to begin with."),
    click.option("--max-tokens", type=click.IntRange(0), help="Of an answer. [default: until the context is full]"),
    click.option("--temperature", type=click.FloatRange(0), help="[default: greedy, or 1 with --top-k or --top-p]"),
    click.option("--top-k", type=click.IntRange(0), help="Draw from this many of the likeliest tokens."),
    click.option("--top-p", type=click.FloatRange(0, 1), help="Draw from the likeliest tokens that reach this share."),
    click.option("--seed", type=click.IntRange(0), default=0, help="Of the draws."),
    device_options,
)


@click.command("generate")
@_options
@click.argument("prompt")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@json_option
def generate(model: Path, prompt: str, system: str | None, raw: bool, as_json: bool, **options: Any) -> None:
    """Stream a language model's answer to PROMPT. With - as PROMPT, read it from standard input."""
    if raw and system is not None:
        raise InputError("--system needs the chat template: leave out --raw")
    opened, prompt = _open(model, options), _standard_input().read() if prompt == "-" else prompt
    messages = prompt if system is None else [_message("system", system), _message("user", prompt)]
    pieces = opened.generate(messages, raw=raw, **options)
    if as_json:
        facts = {"model": str(model), "device": opened.device_name, "text": "".join(pieces)}
        rate = opened.statistics.decode_tokens_per_s
        return print_json({**facts, **asdict(opened.statistics), "decode_tokens_per_s": rate})
    _show(pieces)
    return _summarise(opened)


@click.command("chat")
@_options
def chat(model: Path, system: str | None, **options: Any) -> None:
    """Talk to a language model, a line for each message. /reset starts anew; /exit or Ctrl-D ends.

    Ctrl-C stops an answer, which is then forgotten.
    """
    opened, start = _open(model, options), [] if system is None else [_message("system", system)]
    opened.encode([*start, _message("user", "")])  # refuses a model without a tokeniser or a template now
    messages, lines = start, _standard_input()
    while True:
        if lines.isatty():
            click.echo("> ", nl=False, err=True)
        if not (line := lines.readline()) or (line := line.strip()) == "/exit":
            return
        if line == "/reset":
            messages = start
        elif line:
            asked = [*messages, _message("user", line)]
            try:
                messages = [*asked, _message("assistant", _show(opened.generate(asked, **options)))]
                _summarise(opened)
            except KeyboardInterrupt:
                survived_interrupts.release()
                note("Stopped.")
            except InputError as error:
                if not lines.isatty():
                    raise
                note(f"tflrun: {error}. /reset starts anew.")


def _open(model: Path, options: dict[str, Any]) -> "LanguageModel":
    """It takes its own keywords out of `options`."""
    open_device_early(options["device"])
    from tflrun.language.model import LanguageModel

    opened = LanguageModel(model, **{key: options.pop(key) for key in ("tokenizer", "device", "kernels", "precision")})
    log, context = logging.getLogger("tflrun.language"), click.get_current_context()
    log.disabled = True  # the summary tells of a full context, on a line of its own
    context.call_on_close(lambda: setattr(log, "disabled", False))
    return context.with_resource(opened)


def _standard_input() -> IO[str]:
    return click.open_file("-", encoding="utf-8-sig", errors="replace")


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _show(pieces: Iterable[str]) -> str:
    """Print a text as it comes, with no control characters but line feeds and tabs."""
    shown = []
    try:
        for piece in pieces:
            shown.append(piece)
            click.echo(re.sub("[^\n\t]+", lambda match: printable(match[0]), piece), nl=False)
    finally:
        click.echo()
    return "".join(shown)


def _summarise(model: "LanguageModel") -> None:
    x = model.statistics
    if x.finish_reason == "context":
        note(f"The text ends here, since the model's context of {model.context_length} tokens is full.")
    first = f"in {x.first_token_s:.3g} s after a prompt of {x.prompt_tokens}"
    if x.generated_tokens > 1:
        note(f"{x.generated_tokens} tokens at {x.decode_tokens_per_s:,.1f} tokens/s; the first {first}.")
    elif x.generated_tokens:
        note(f"1 token {first}.")
