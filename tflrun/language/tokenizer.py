"""Hugging Face's and SentencePiece's tokenisers behind one interface, and decoding a stream of tokens."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any, Protocol

from tflrun.errors import InputError

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# GPT-2's character for each byte: a printable one stands for itself, and the others follow from U+0100 on.
_SPELLED = {x: x for x in _PRINTABLE} | {x: 256 + i for i, x in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_UNSPELLED = {character: byte for byte, character in _SPELLED.items()}
_UNLIMITED = re.compile(rb'\{\s*"version":\s*"[\d.]*",\s*"truncation":\s*null,\s*"padding":\s*null,')  # as most begin
_CHARACTER_TOKENS = 8  # a character that is still incomplete after this many is invalid


class Tokenizer(Protocol):
    start: list[int]  # what it puts before a text, by its own account
    stops: list[int]

    def encode(self, text: str) -> list[int]:
        """Special tokens are found in the text, and none is added."""

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens, or ids that it does not know."""

    def token_id(self, token: str) -> int | None: ...

    def token(self, number: int) -> str: ...


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"text needs the package {name}: install tflrun's `text` extra") from None


class JsonTokenizer:
    def __init__(self, content: bytes) -> None:
        if not _UNLIMITED.match(content):
            content = json.dumps(json.loads(content) | {"truncation": None, "padding": None}).encode()
        inner = library("tokenizers").Tokenizer.from_str(str(content, "utf-8"))
        self._inner = inner.compile() if hasattr(inner, "compile") else inner  # transformers pins a version before 1
        first = self._inner.encode("x").ids[:1]
        self.start, self.stops = [] if first == self.encode("x")[:1] else first, list[int]()

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(ids)

    def token_id(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def token(self, number: int) -> str:
        return self._inner.id_to_token(number) or ""


class SentencePieceTokenizer:
    def __init__(self, content: bytes, byte_level: bool = False) -> None:
        self._inner = inner = library("sentencepiece").SentencePieceProcessor()
        try:
            inner.load_from_serialized_proto(content)
        except RuntimeError:  # its message is a line of C++
            raise ValueError("it is not a valid SentencePiece model") from None
        self._size, self._byte_level = inner.get_piece_size(), byte_level
        self.start, self.stops = ([x] if x >= 0 else [] for x in (inner.bos_id(), inner.eos_id()))
        controls = sorted((inner.id_to_piece(i) for i in range(self._size) if inner.is_control(i)), key=len)
        self._controls = re.compile(f"({'|'.join(map(re.escape, reversed(controls))) or '(?!)'})")

    def encode(self, text: str) -> list[int]:
        """SentencePiece itself never finds control tokens, such as </s>, in a text."""
        ids: list[int] = []
        for position, part in enumerate(self._controls.split(text)):
            spelled = part.encode().decode("latin-1").translate(_SPELLED) if self._byte_level else part
            ids += [self._inner.piece_to_id(part)] if position % 2 else self._inner.encode(spelled)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text = self._inner.decode([x for x in ids if x < self._size]) or ""
        if self._byte_level:
            return text.translate(_UNSPELLED).encode("latin-1", "replace").decode(errors="replace")
        return text

    def token_id(self, token: str) -> int | None:
        return number if self.token(number := self._inner.piece_to_id(token)) == token else None

    def token(self, number: int) -> str:
        return self._inner.id_to_piece(number) if number < self._size else ""


def stream(tokenizer: Tokenizer, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
    """Text in whole characters. Tokens are decoded behind the ones `before` them, on which a leading space depends."""
    window, shown = [*before], len(before)
    known = tokenizer.decode(window)
    for token in ids:
        window.append(token)
        text = tokenizer.decode(window)
        if len(text) > len(known) and (not text.endswith("\ufffd") or len(window) - shown >= _CHARACTER_TOKENS):
            yield text[len(known) :]
            window = window[shown:]
            shown, known = len(window), tokenizer.decode(window)
    if rest := tokenizer.decode(window)[len(known) :]:
        yield rest


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if ends := [held.index(stop) for stop in stops if stop in held]:
            yield from filter(None, [held[: min(ends)]])
            return
        safe = next(i for i in range(len(held) + 1) if i == len(held) or any(x.startswith(held[i:]) for x in stops))
        if safe:
            yield held[:safe]
            held = held[safe:]
    yield from filter(None, [held])
