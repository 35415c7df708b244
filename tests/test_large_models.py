"""The large architectures of tools.large, in tiny configurations."""

import numpy as np
import pytest

from support import oracle, ours
from tools.large.architectures import ARCHITECTURES
from tools.large.bench import relative_error
from tools.large.layers import random_weights

PICTURE = np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
TINY = {
    "resnet50": ({"size": 32, "width": 4, "blocks": (2, 1)}, [PICTURE]),
    "minilm": (
        {"tokens": 5, "width": 12, "heads": 3, "layers": 2, "vocabulary": 9},
        [np.int32([[3, 8, 1, 0, 0]]), np.int32([[1, 1, 1, 0, 0]])],
    ),
    "vit_base": ({"size": 32, "width": 12, "heads": 3, "layers": 2}, [PICTURE]),
    "whisper_tiny_encoder": (
        {"frames": 10, "width": 12, "heads": 3, "layers": 2},
        [PICTURE.ravel()[:800].reshape(1, 80, 10)],
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_agrees_with_litert(name):
    sizes, feed = TINY[name]
    content, other = (ARCHITECTURES[name](random_weights(seed), **sizes) for seed in (0, 1))
    expected = oracle(content, feed)
    assert relative_error(ours(content, feed, "numpy"), expected, batch=1) < 1e-5
    assert relative_error(ours(other, feed, "numpy"), expected, batch=1) > 0.1
