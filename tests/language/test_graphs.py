"""What `LanguageModel` changes in a file's graphs."""

import numpy as np
import pytest

import tflrun
from tflrun.language.sampling import LOGITS
from tools.builder import Builder, Tensor, const


@pytest.mark.parametrize(("length", "faulty"), [(6, True), (4, True), (4, False)])
def test_one_head_of_keys_is_transposed_even_if_the_converter_reshapes_it(length, faulty):
    b, random, specs = Builder(), np.random.default_rng(0), [Tensor(shape=(1, n, 1, 4)) for n in (1, length, length)]
    query, values = (np.float32(random.normal(size=spec.shape)) for spec in specs[:2])

    def reshaped(x, *shape):
        return b.op("RESHAPE", [x, const(shape)], Tensor(shape=shape))

    def attention(query, keys, values):
        keys = reshaped(keys, 1, 1, 4, length) if faulty else reshaped(keys, 1, 1, length, 4)
        scores = b.op("BATCH_MATMUL", [query, keys], adj_y=not faulty)
        return b.op("BATCH_MATMUL", [b.op("SOFTMAX", [scores], beta=1.0), reshaped(values, 1, 1, length, 4)])

    inputs = {name: b.input(Tensor("int32", (1,))) for name in ("tokens", "input_pos")}
    inputs["kv_cache_k_0"] = b.input(specs[1])
    keys = b.op("ADD", [inputs["kv_cache_k_0"], const(values**2, "float32")], specs[1])
    options = {
        "name": "odml.scaled_dot_product_attention",
        "decomposition_subgraph_index": b.subgraph(specs, attention),
    }
    logits = b.op("STABLEHLO_COMPOSITE", [const(query, "float32"), keys, const(values, "float32")], specs[0], **options)
    b.signature("decode", inputs, {"logits": logits, "kv_cache_k_0": keys})

    found = tflrun.LanguageModel(b.finish([logits, keys]), device="numpy")._engine.run((LOGITS, 0, (0,)))
    shares = np.exp(values[0, :, 0] ** 2 @ query.ravel())
    np.testing.assert_allclose(found, shares / shares.sum() @ values[0, :, 0], atol=1e-5)
