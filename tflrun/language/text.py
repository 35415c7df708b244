"""From a prompt or messages to tokens, by the tokeniser, chat template and special tokens of a bundle or a folder."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tflrun.core.files import reading
from tflrun.errors import InputError, UnsupportedError
from tflrun.language.source import Source
from tflrun.language.template import Template
from tflrun.language.tokenizer import JsonTokenizer, SentencePieceTokenizer, Tokenizer, library
from tflrun.loader import bundle
from tflrun.metadata.llm import LlmMetadata

Messages = Sequence[Mapping[str, Any]]
_SIZE_BYTES = 8  # before a bundle's compressed tokenizer.json


class TextCodec:
    """A tokeniser at `path` comes before the bundle's, and so does a chat template beside it."""

    def __init__(self, source: Source, path: str | os.PathLike[str] | None) -> None:
        said, part, self._special = source.metadata, source.tokenizer, dict[str, str]()
        if path is not None:
            with _parsing(f"the tokeniser {os.fspath(path)}"):
                self.tokenizer, said, self._special = _from_files(Path(path), said)
            self._template = _template_of(said)
        elif part is None:
            raise InputError(
                f"{source.origin} has no tokeniser: give a tokenizer.json or a SentencePiece model, "
                "or the folder that holds it, as --tokenizer (in Python, tokenizer=)"
            )
        else:
            self._template = _template_of(said)  # first, so that its process starts while the tokeniser is parsed
            with _parsing(f"the tokeniser of {source.origin}"):
                self.tokenizer = _from_part(part, said)
        self._said = said
        self._start = self._ids(said.start) or self.tokenizer.start
        # Exporters add each stop text again behind punctuation, which is part of the answer.
        texts = {stop for stop in said.stops if stop and isinstance(stop, str)}
        texts = {stop for stop in texts if stop[1:] not in texts}
        stops = [self._ids(stop) for stop in said.stops if isinstance(stop, tuple)]
        markers = {stop: stop.strip() if stop.strip().endswith((">", "]")) else stop for stop in sorted(texts)}
        single = {stop: self.tokenizer.token_id(marker) for stop, marker in markers.items()}
        ids = [*(x[0] for x in stops if len(x) == 1), *(x for x in single.values() if x is not None)]
        self.stop_ids = ids or self.tokenizer.stops
        longer = (self.tokenizer.decode(x) for x in stops if len(x) > 1)
        self.stop_texts = [*(stop for stop, token in single.items() if token is None), *filter(None, longer)]

    def _ids(self, token: str | tuple[int, ...]) -> list[int]:
        if isinstance(token, tuple):
            return [x for x in token if x >= 0]
        return self.tokenizer.encode(token) if (number := self.tokenizer.token_id(token)) is None else [number]

    @property
    def has_template(self) -> bool:
        return bool(self._template or self._said.affixes)

    def encode(self, prompt: str | Messages) -> list[int]:
        """A text as it is, or messages by the chat template. Either begins with the start token, if there is one."""
        text = prompt if isinstance(prompt, str) else self._render(_checked(prompt))
        with _parsing("the prompt"):
            text.encode()  # names a byte that is not UTF-8, as a command line may have
            ids = self.tokenizer.encode(text)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _render(self, messages: list[dict[str, str]]) -> str:
        if self._template:
            library("jinja2")
            ends = self.tokenizer.stops or sorted(self.stop_ids)[:1]  # a bundle lists its stops in no order
            start, end = ("".join(map(self.tokenizer.token, ids)) for ids in (self._start, ends))
            special = {"bos_token": start, "eos_token": end} | self._special
            return self._template.render(messages=messages, add_generation_prompt=True, **special)
        if not (affixes := self._said.affixes):
            raise InputError(
                "the model has no chat template: give a text instead of messages, "
                "or as the tokeniser a folder with tokenizer_config.json or chat_template.jinja"
            )
        ending = next((stop for stop in self._said.stops if isinstance(stop, str)), "")
        affixes = {"assistant": ("", ending)} | affixes
        turns = (message["content"].join(affixes.get(message["role"], ("", "\n"))) for message in messages)
        return self._said.preamble + "".join(turns) + affixes["assistant"][0]

    def close(self) -> None:
        if self._template:
            self._template.close()


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    with reading(what):
        try:
            yield
        except BaseException as error:
            if type(error).__name__ == "PanicException":  # of Rust code, and no `Exception`
                raise ValueError(error) from None
            raise


def _template_of(said: LlmMetadata) -> Template | None:
    return Template(said.template) if said.template else None


def _from_part(part: bundle.Part, said: LlmMetadata) -> Tokenizer:
    if part.kind == bundle.SENTENCEPIECE:
        return SentencePieceTokenizer(bytes(part.content), said.byte_level)
    size = int.from_bytes(part.content[:_SIZE_BYTES], "little")
    return JsonTokenizer(bundle.inflate(part.content[_SIZE_BYTES:], size))


def _from_files(path: Path, said: LlmMetadata) -> tuple[Tokenizer, LlmMetadata, dict[str, str]]:
    """A tokeniser as Hugging Face saves it, the metadata with what the files beside it say, and its special tokens."""
    if path.is_dir():
        files = [path / name for name in ("tokenizer.json", "tokenizer.model") if (path / name).exists()]
        if not files:
            raise ValueError("the folder has no tokenizer.json or tokenizer.model")
        path = files[0]

    def beside(name: str) -> str:
        return file.read_text("utf-8-sig") if (file := path.with_name(name)).exists() else ""

    if path.suffix.lower() == ".json":
        tokenizer: Tokenizer = JsonTokenizer(path.read_bytes())
    else:
        tokenizer = SentencePieceTokenizer(path.read_bytes(), said.byte_level)
    config, generation = (json.loads(beside(f"{name}_config.json") or "{}") for name in ("tokenizer", "generation"))
    named = {key: x["content"] if isinstance(x, dict) else x for key, x in config.items() if key.endswith("_token")}
    special = {key: x for key, x in named.items() if isinstance(x, str)}
    template = beside("chat_template.jinja") or config.get("chat_template") or said.template
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}["default"]
    ends = generation.get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    stops = [*said.stops, *((int(x),) for x in ends), *filter(None, [special.get("eos_token")])]
    return tokenizer, replace(said, template=str(template), stops=stops), special


def _checked(messages: Messages) -> list[dict[str, str]]:
    """Each content as one text. It may be given as a list of parts, as in {"type": "text", "text": ...}."""
    form = "a prompt is a text, or a list of messages such as {'role': 'user', 'content': 'Hello'}"
    if not isinstance(messages, Sequence) or not messages or not all(isinstance(x, Mapping) for x in messages):
        raise InputError(form)
    checked = []
    for message in messages:
        role, content = message.get("role"), message.get("content")
        if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
            if other := next((part for part in content if not isinstance(part.get("text"), str)), None):
                kind = other.get("type", "this kind")
                raise UnsupportedError(f"tflrun takes only text, not {kind}: it runs no vision or audio encoder for it")
            content = "".join(part.get("text", "") for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise InputError(form)
        checked.append({"role": role, "content": content})
    return checked
