"""A tiny language model with random weights, in the forms that the exporters write, and tokenisers for it."""

import io
import json
from dataclasses import dataclass
from functools import cache

import numpy as np

from tools.builder import Builder, Tensor, const
from tools.bundles import litertlm

WIDTH, HEADS, DEPTH, VOCABULARY = 16, 2, 8, 300
START, END, TURN = "<s>", "</s>", "<turn>"
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
<turn>{{ message.role }}:{{ message.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<turn>assistant:{% endif %}"""


@dataclass(frozen=True)
class Form:
    """Only `window`, `recurrent` and `int8` change what the model computes."""

    prefills: tuple = (4, 8)
    context: int = 30
    mask: str | None = "float32"  # the type of that input; without one, the graph makes its own
    param_tensor: bool = False  # whether that input says where the cache is written
    transposed: bool = True  # whether the cache of values has its positions last
    embedder: tuple = ()  # the lengths of a separate embedder
    window: int = 0  # of the first layer
    ring: int = 0  # the length of that layer's cache, which then takes a `local_mask`
    recurrent: bool = False  # whether there is also a state that sums up all tokens
    dynamic: bool = False  # whether the file leaves the context's length open
    int8: bool = False  # whether the layers are dynamic-range


def _weights(seed, *shape, deviation=0.4):
    return const(np.random.default_rng(seed).normal(0, deviation, shape), "float32")


def _ints(b, name, *inputs, **options):
    return b.op(name, [x if isinstance(x, int) else const(x) for x in inputs], Tensor("int32"), **options)


def _reshape(b, x, *shape):
    return b.op("RESHAPE", [x, const(shape)])


def _embed(b, tokens, length):
    rows = b.op("GATHER", [_weights(0, VOCABULARY, WIDTH, deviation=1), _reshape(b, tokens, length)], Tensor())
    return _reshape(b, rows, 1, length, WIDTH)


def _additive(b, visible):
    return b.op("SELECT_V2", [visible, const(0, "float32"), const(-1e4, "float32")], Tensor())


def _written(b, cache, update, start, axis, length=1):
    shape = (1, HEADS, DEPTH, length) if axis == 3 else (1, HEADS, length, DEPTH)
    update = b.op("RESHAPE", [update, const(shape)], Tensor(shape=shape))
    indices = _ints(b, "MUL", start, np.arange(4) == axis)
    return b.op("DYNAMIC_UPDATE_SLICE", [cache, update, indices], b.specs[cache].like(shape=b.specs[cache].shape))


def _step(b, form, length, decodes):
    """Add the graph of one signature. Gives its inputs and its outputs by their names."""
    inputs, outputs = {}, {}

    def given(name, dtype, *shape):
        signature = tuple(-1 if n == form.context else n for n in shape) if form.dynamic else None
        shape = tuple(map(abs, signature or shape))
        inputs[name] = b.input(Tensor(dtype, shape, name=name, signature=signature))
        return inputs[name]

    def product(x, seed, rows=WIDTH):
        weights = _weights(seed, rows, WIDTH)
        if form.int8:
            x = b.op("RESHAPE", [x, const([1, length, WIDTH])], Tensor(shape=(1, length, WIDTH)))  # XNNPACK needs it
            scales = np.abs(weights.data).max(axis=1) / 127
            weights = const(np.rint(weights.data / scales[:, None]), "int8", scale=scales)
        return b.op("FULLY_CONNECTED", [x, weights, None], keep_num_dims=True)

    def heads(x):
        return b.op("TRANSPOSE", [_reshape(b, x, 1, length, HEADS, DEPTH), const([0, 2, 1, 3])])

    positions = given("input_pos", "int32", length)
    if form.embedder:
        x = given("embeddings", "float32", 1, length, WIDTH)
    else:
        x = _embed(b, given("tokens", "int32", 1, length), length)
    x = b.op("ADD", [x, b.op("GATHER", [_weights(1, form.context, WIDTH, deviation=1), positions], Tensor())])
    ages = _ints(b, "SUB", _reshape(b, positions, length, 1), np.arange(form.context))
    mask = given("mask", form.mask, 1, 1, length, form.context) if form.mask else None
    if form.mask != "float32":
        mask = _additive(b, mask or b.op("GREATER_EQUAL", [ages, const(0)], Tensor("bool")))
    start = _ints(b, "SLICE", positions, [0], [1])
    if form.param_tensor:  # its first number, by way of all that LiteRT-LM fills in
        numbers = _reshape(b, given("param_tensor", "int32", 1, 1, 1, 7), 7)
        start = _ints(b, "SUM", _ints(b, "MUL", numbers, [-1, 1, 1, 1, 1, 1, 1]), [0], keep_dims=True)
        start = _ints(b, "SUB", start, [2 * length])
    if form.recurrent:
        before = given("kv_cache_c_2", "float32", 1, 1, WIDTH)
        sums = b.op("ADD", [before, b.op("CUMSUM", [x, const(1)])])
        outputs["kv_cache_c_2"] = b.op("SLICE", [sums, const([0, length - 1, 0]), const([1, 1, WIDTH])])
        x = b.op("ADD", [x, b.op("SIN", [sums])])

    for layer in range(2):
        ring, own, axis = form.ring * (layer == 0), mask, 3 if form.transposed else 2
        size, names = ring or form.context, (f"kv_cache_k_{layer}", f"kv_cache_v_{layer}")
        query, key, value = (heads(product(x, 10 * layer + i)) for i in (2, 3, 4))
        value = b.op("TRANSPOSE", [value, const([0, 1, 3, 2])]) if form.transposed else value
        old_keys = given(names[0], "float32", 1, HEADS, size, DEPTH)
        old_values = given(names[1], "float32", 1, HEADS, *((DEPTH, size) if form.transposed else (size, DEPTH)))
        keys, values = old_keys, old_values
        for i in range(length if ring else 0):
            slot = _ints(b, "FLOOR_MOD", _ints(b, "ADD", start, [i]), [ring])
            one_key, one_value = (b.op("GATHER", [y, const([i])], axis=a) for y, a in ((key, 2), (value, axis)))
            keys, values = _written(b, keys, one_key, slot, 2), _written(b, values, one_value, slot, axis)
        if not ring:
            keys, values = _written(b, keys, key, start, 2, length), _written(b, values, value, start, axis, length)
        outputs |= dict(zip(names, (keys, values)))
        if ring:
            own = given("local_mask", "float32", 1, 1, length, ring if decodes else ring + length)
        elif form.window and layer == 0:
            own = b.op("ADD", [mask, _additive(b, b.op("LESS", [ages, const(form.window)], Tensor("bool")))])
        if ring and not decodes:
            keys = b.op("CONCATENATION", [old_keys, key], axis=2)
            values = b.op("CONCATENATION", [old_values, value], axis=axis)
        scores = b.op("MUL", [b.op("BATCH_MATMUL", [query, keys], adj_y=True), const(0.2, "float32")])
        shares = b.op("SOFTMAX", [b.op("ADD", [scores, own])], beta=1.0)
        mixed = b.op("TRANSPOSE", [b.op("BATCH_MATMUL", [shares, values], adj_y=form.transposed), const([0, 2, 1, 3])])
        x = b.op("ADD", [x, b.op("TANH", [product(_reshape(b, mixed, 1, length, WIDTH), 10 * layer + 5)])])
    if decodes:
        weights = _weights(6, VOCABULARY, WIDTH)
        logits = Tensor(shape=(1, 1, VOCABULARY))
        outputs["logits"] = b.op("FULLY_CONNECTED", [x, weights, None], logits, keep_num_dims=True)
    return inputs, outputs


def _signed(builders):
    """A model from functions that each add the graph of one signature, by its key."""
    b, (first, *others) = Builder(), builders
    for key in others:
        named = []

        def body(key=key, named=named):
            named.extend(builders[key](b))
            return list(named[1].values())

        graph = b.subgraph([], body)
        b.signature(key, *named, graph)
    inputs, outputs = builders[first](b)
    b.signature(first, inputs, outputs)
    return b.finish(list(outputs.values()))


@cache
def tflite(form=Form()):
    prefills = {f"prefill_{n}": lambda b, n=n: _step(b, form, n, False) for n in form.prefills}
    return _signed(prefills | {"decode": lambda b: _step(b, form, 1, True)})


def _embedder(b, length):
    tokens = b.input(Tensor("int32", (1, length)))
    return {"token_ids": tokens}, {"embeddings": _embed(b, tokens, length)}


def bundle(form=Form(), **parts):
    """The keywords are `litertlm`'s, and replace a JSON tokeniser, a chat template and special tokens."""
    models = {"prefill_decode": tflite(form), **parts.pop("models", {})}
    if form.embedder:
        models["embedder"] = _signed({f"embedder_{n}": lambda b, n=n: _embedder(b, n) for n in form.embedder})
    usual = {"tokenizer_json": tokenizer_json(), "jinja_prompt_template": TEMPLATE, "max_num_tokens": form.context}
    usual |= {"start_token": {"token_str": START}, "stop_tokens": [{"token_ids": {"ids": [1]}}]}
    return litertlm(models, sliding_window=form.window * bool(form.ring), **usual | parts)


_CORPUS = ["the user and the assistant say that the cat sat on the mat, and then it went to sleep in the warm sun"]


@cache
def tokenizer_json():
    """Byte-level, so that a character may take several tokens."""
    printable = [x for x in range(33, 256) if x not in range(127, 161) and x != 173]
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("a", "t"), ("c", "at"), ("Ġ", "cat")]
    tokens = [START, END, TURN, *map(chr, [*printable, *range(256, 324)]), *map("".join, merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    added = [{"id": i, "content": token, "special": True, **flags} for i, token in enumerate(tokens[:3])]
    described = {"version": "1.0", "added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model}
    return json.dumps(described).encode()


@cache
def sentencepiece():
    from sentencepiece import SentencePieceTrainer

    options = {"model_type": "bpe", "byte_fallback": True, "user_defined_symbols": [TURN], "minloglevel": 2}
    file = io.BytesIO()
    SentencePieceTrainer.train(sentence_iterator=iter(_CORPUS), model_writer=file, vocab_size=VOCABULARY, **options)
    return file.getvalue()
