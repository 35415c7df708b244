"""`LanguageModel`: streams of text or tokens from a prompt."""

import logging
import operator
import os
import threading
import time
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tflrun.errors import ArgumentTypeError, InputError
from tflrun.language import source, tokenizer
from tflrun.language.engine import Engine
from tflrun.language.sampling import Sampler, check_count
from tflrun.language.text import Messages, TextCodec

log = logging.getLogger("tflrun.language")


@dataclass
class Statistics:
    """Of one call. The seconds leave out what the caller does between tokens, but not planning at a first use."""

    prompt_tokens: int = 0
    reused_tokens: int = 0  # those of the prompt that were in the cache
    generated_tokens: int = 0  # with the stop token
    first_token_s: float = 0
    decode_s: float = 0  # for the tokens after the first
    finish_reason: str | None = None  # "stop", "max_tokens" or "context"; None if the stream has not ended

    @property
    def decode_tokens_per_s(self) -> float:
        return (self.generated_tokens - 1) / self.decode_s if self.decode_s else 0.0


class LanguageModel:
    """A .litertlm bundle, a .task archive or a .tflite file with prefill and decode signatures.

    `tokenizer` is a tokenizer.json, a SentencePiece model or their folder; the default is the bundle's.
    The keywords are `Interpreter`'s `device`, `precision` and `kernels`. `statistics` describes the latest call.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes,
        tokenizer: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(path, str | os.PathLike | bytes | bytearray | memoryview):
            raise ArgumentTypeError(f"the model must be a path or bytes, not {type(path).__name__}")
        if not isinstance(tokenizer, str | os.PathLike | None):
            raise ArgumentTypeError(f"tokenizer must be a path, not {type(tokenizer).__name__}")
        if keywords.pop("batch_size", None) not in (None, 1):
            raise InputError("a language model runs one sequence at a time: leave out batch_size")
        keywords = {key: x for key, x in keywords.items() if not key.startswith(("num_threads", "experimental_"))}
        self._source, self._tokenizer = source.read(path), tokenizer
        self._engine, self._lock = Engine(self._source, **keywords), threading.RLock()
        self.device_name: str = self._engine.model.device_name
        self.context_length: int = self._engine.signatures.context
        self.vocabulary_size: int = self._engine.signatures.vocabulary
        self.statistics = Statistics()
        if self._source.unused:
            log.warning("tflrun: only text goes in; these parts are not run: %r", self._source.unused)

    @cached_property
    def _codec(self) -> TextCodec:
        return TextCodec(self._source, self._tokenizer)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The ids that a bundle names, which takes no tokeniser; or else the tokeniser's, if there is one."""
        named = [stop[0] for stop in self._source.metadata.stops if isinstance(stop, tuple) and len(stop) == 1]
        return self._codec.stop_ids if self._tokenizer or (self._source.tokenizer and not named) else named

    def encode(self, prompt: str | Messages, raw: bool = False) -> list[int]:
        """The tokens that `generate` starts from."""
        with self._lock:
            if isinstance(prompt, str) and self._codec.has_template and not raw:
                prompt = [{"role": "user", "content": prompt}]
            return self._codec.encode(prompt)

    def decode(self, ids: Iterable[int]) -> str:
        return self._codec.tokenizer.decode(self._checked(ids))

    def generate(
        self,
        prompt_or_messages: str | Messages,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        raw: bool = False,
    ) -> Generator[str, None, None]:
        """Pieces of the answer. It is greedy without `temperature`, `top_k` and `top_p`; the default seed is 0.

        A text is a user's message if the model has a chat template. With `raw`, or without one, it is continued.
        """
        ids, codec = self.encode(prompt_or_messages, raw), self._codec
        sampler, statistics = Sampler(temperature, top_k, top_p, seed), Statistics()
        tokens = self._start(ids, max_tokens, codec.stop_ids, sampler, statistics)
        continued = isinstance(prompt_or_messages, str) and (raw or not codec.has_template)

        def pieces() -> Generator[str, None, None]:
            text = tokenizer.stream(codec.tokenizer, tokens, ids[-4:] if continued else ())
            yield from tokenizer.until(text, codec.stop_texts) if codec.stop_texts else text
            statistics.finish_reason = statistics.finish_reason or "stop"

        return pieces()

    def generate_tokens(
        self,
        ids: Iterable[int],
        max_tokens: int | None = None,
        stop: Iterable[int] | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Generator[int, None, None]:
        """The tokens that follow `ids`, up to and without the first that is in `stop`, by default `stop_tokens`."""
        stops = self.stop_tokens if stop is None else _integers(stop, "stop")
        return self._start(ids, max_tokens, stops, Sampler(temperature, top_k, top_p, seed), Statistics())

    def _checked(self, ids: Iterable[int]) -> list[int]:
        tokens = _integers(ids, "ids")
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary_size:
            wrong = min(tokens) if min(tokens) < 0 else max(tokens)
            raise InputError(f"the token {wrong} is outside the model's vocabulary of {self.vocabulary_size}")
        return tokens

    def _start(
        self, ids: Iterable[int], limit: int | None, stops: Collection[int], sampler: Sampler, statistics: Statistics
    ) -> Generator[int, None, None]:
        """Raises for bad arguments at the call, not at the first token."""
        prompt = self._checked(ids)
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) > self.context_length:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, but the model's context holds {self.context_length}"
            )
        check_count("max_tokens", 0 if limit is None else limit, 0)
        self.statistics, statistics.prompt_tokens = statistics, len(prompt)
        return self._tokens(prompt, limit, frozenset(stops), sampler, statistics)

    def _tokens(
        self, prompt: list[int], limit: int | None, stops: frozenset[int], sampler: Sampler, statistics: Statistics
    ) -> Generator[int, None, None]:
        """If another stream has used the cache in between, this one's steps are run again."""
        engine, method, room = self._engine, sampler.method, self.context_length - len(prompt) + 1
        count = room if limit is None else min(limit, room)
        settings = sampler.settings(count)
        steps, token, history = engine.schedule(prompt[:-1], method), prompt[-1], None
        for made in range(count):
            start = time.perf_counter()
            with self._lock:
                if engine.history is not history:
                    reused, history = engine.restore(steps), engine.history
                    tokens = engine.decode(method, len(prompt) - 1 + made, token, settings[made:])
                steps.append((method, len(prompt) - 1 + made, (token,)))
                token = next(tokens)
            if made:
                statistics.decode_s += time.perf_counter() - start
            else:
                statistics.first_token_s, statistics.reused_tokens = time.perf_counter() - start, reused
            statistics.generated_tokens += 1
            if token in stops:
                statistics.finish_reason = "stop"
                return
            yield token
        statistics.finish_reason = "max_tokens" if count == limit else "context"
        if count != limit:
            log.warning("tflrun: the text ends here, since the context of %d tokens is full", self.context_length)

    def close(self) -> None:
        """Free the device's memory now."""
        with self._lock:
            self._engine.close()
            if "_codec" in vars(self):
                self._codec.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _integers(values: Iterable[int], name: str) -> list[int]:
    try:
        return list(map(operator.index, values))
    except TypeError:
        raise InputError(f"{name} must be a flat sequence of whole numbers, which are token ids") from None
