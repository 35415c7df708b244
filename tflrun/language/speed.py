"""Timing a language model through `generate_tokens`."""

import time
from statistics import median

import numpy as np

from tflrun.language.model import LanguageModel


def rates(model: LanguageModel, prompt_tokens: int, decode_tokens: int, runs: int) -> dict[str, float]:
    """Medians over random prompts, by the caller's clock, after a run that plans. A small context shortens both parts.

    Each prompt has a first token of its own, so that none finds a prefix in the cache.
    """
    if prompt_tokens + decode_tokens > model.context_length:
        prompt_tokens = max(min(prompt_tokens, model.context_length // 2), 1)
        decode_tokens = min(decode_tokens, model.context_length - prompt_tokens)
    prompts = np.random.default_rng(0).integers(model.vocabulary_size, size=(runs + 1, prompt_tokens))
    prompts[:, 0] = np.arange(runs + 1) % model.vocabulary_size
    firsts, rests = [], []
    for prompt in prompts.tolist():
        start = time.perf_counter()
        next(tokens := model.generate_tokens(prompt, decode_tokens + 1, stop=[]))
        firsts.append((middle := time.perf_counter()) - start)
        list(tokens)
        rests.append(time.perf_counter() - middle)
    return {
        "prompt_tokens": prompt_tokens,
        "decode_tokens": decode_tokens,
        "first_token_us": median(firsts[1:]) * 1e6,
        "prefill_tokens_per_s": prompt_tokens / median(firsts[1:]),
        "decode_tokens_per_s": decode_tokens / median(rests[1:]),
        "compile_s": max(firsts[0] - median(firsts[1:]), 0),
    }
