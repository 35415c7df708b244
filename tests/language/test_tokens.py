"""`generate_tokens` on each form of a tiny model, against LiteRT running its plainest form token by token."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import tflrun
from cases import CASES
from tflrun.compiled_model.binding import Mode, SessionCall
from tflrun.language import engine
from tflrun.language.sampling import LOGITS
from tflrun.opencl.executor import DeviceExecutor
from tools.bundles import archive, litertlm
from tools.language_models import VOCABULARY, Form, bundle, tflite

PROMPT = np.random.default_rng(0).integers(3, VOCABULARY, 40).tolist()
FORMS = {
    "mask": Form(),
    "no mask": Form(mask=None, transposed=False, prefills=(8,)),
    "cache shorter than a head": Form(mask=None, context=7, prefills=(4,)),
    "param_tensor": Form(mask="bool", param_tensor=True),
    "no prefill": Form(prefills=()),
    "embedder": Form(embedder=(1, 4, 8)),
    "single-token embedder": Form(embedder=(1,), prefills=(4,)),
    "window": Form(window=5),
    "ring": Form(window=5, ring=6, prefills=(4,)),
    "recurrent": Form(recurrent=True, context=16),
    "dynamic": Form(dynamic=True),
}


@cache
def litert(form, prompt, count):
    """Its greedy tokens, and the logits of the last."""
    plain = Form((), form.context, None, transposed=False, window=form.window, recurrent=form.recurrent, int8=form.int8)
    decode = Interpreter(model_content=tflite(plain)).get_signature_runner("decode")
    state = {name: np.zeros(x["shape"], x["dtype"]) for name, x in decode.get_input_details().items() if "kv" in name}
    tokens = list(prompt)
    for position in range(min(len(prompt) + count - 1, form.context)):
        state = decode(tokens=np.int32([[tokens[position]]]), input_pos=np.int32([position]), **state)
        logits = state.pop("logits").ravel()
        tokens += [int(logits.argmax())] * (position == len(tokens) - 1)
    return tokens[len(prompt) :], logits


def greedy(form, prompt, count=99):
    return litert(form, tuple(prompt), count)[0]


def opened(form=FORMS["mask"], device="numpy", **parts):
    return tflrun.LanguageModel(bundle(form, **parts), device=device)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_litert_s_tokens_until_its_context_is_full(name):
    model, form = opened(FORMS[name]), FORMS[name]
    assert model.context_length == form.context
    for length in (n for n in (form.context, form.context - 1, 1, 2, 6, 11, 21, 11) if n <= form.context):
        assert list(model.generate_tokens(PROMPT[:length], stop=[])) == greedy(form, PROMPT[:length])
        assert model.statistics.finish_reason == "context"


def test_the_tiny_model_s_tokens_depend_on_all_that_the_forms_vary():
    prompt, form = PROMPT[:11], Form()
    others = [greedy(replace(form, window=n), prompt) for n in (0, 4, 5, 6)]
    others += [greedy(replace(form, recurrent=True), prompt), greedy(form, [7, *prompt[1:]])]
    assert len(set(map(tuple, others))) == len(others)


@pytest.mark.parametrize("name", ["mask", "ring"])
def test_opencl_gives_the_same_and_keeps_the_cache(name, device):
    form = replace(FORMS[name], context=80, prefills=(4,))
    model = opened(form, device)
    for length in (11, 14):
        assert list(model.generate_tokens(PROMPT[:length], 12, stop=[])) == greedy(form, PROMPT[:length], 12)
    assert model._engine._states["kv_cache_k_1"]._host is None
    if name == "mask":
        options = {"temperature": 2, "top_k": 9, "top_p": 0.9, "seed": 3}
        here, there = (list(x.generate_tokens(PROMPT[:5], 12, [], **options)) for x in (model, opened(form)))
        assert here == there != greedy(form, PROMPT[:5], 12)


@pytest.fixture
def gpu(device):
    """On a CPU the GPU's plans run with work-groups of one, for which waiting is safe there."""
    return device if device.kind == "gpu" else device.assuming(replace(device.caps, cpu=False, vector_width=4))


def test_a_gpu_prefills_chunks_as_a_batch_and_enqueues_steps_ahead(gpu, monkeypatch):
    monkeypatch.setattr(engine, "_WIDE_PREFILL", 12)
    monkeypatch.setattr("tflrun.compiler.plan.SHORT_STEP_US", np.inf)
    form, calls = Form(prefills=(4,)), []
    for name in ("run", "start", "wait"):
        monkeypatch.setattr(DeviceExecutor, name, recording(getattr(DeviceExecutor, name), calls))
    model, prompts = opened(form, gpu), (PROMPT[:11], PROMPT[:5] + PROMPT[9:17])
    assert list(model.generate_tokens(prompts[0], 3, stop=[])) == greedy(form, prompts[0], 3)
    assert calls == [("run", 3), *((name, 1) for name in ("start", "start", "wait", "start", "wait", "wait"))]
    found = zip(*zip(*(model.generate_tokens(prompt, 6, stop=[]) for prompt in prompts)))
    assert list(map(list, found)) == [greedy(form, prompt, 6) for prompt in prompts]
    assert list(model.generate_tokens(prompts[1], stop=[])) == greedy(form, prompts[1])


def recording(method, calls):
    def record(executor, *arguments):
        calls.append((method.__name__, executor.plan.target.batch))
        return method(executor, *arguments)

    return record


def test_chunks_that_read_the_cache_before_they_write_it_are_no_batch(gpu):
    with pytest.raises(tflrun.UnsupportedError, match="read first"):
        opened(FORMS["ring"], gpu)._engine._call(4, 2).bound(Mode(2))


def test_chunks_that_are_no_batch_run_one_by_one(monkeypatch):
    monkeypatch.setattr(engine.Engine, "_batched", {24: 8})
    assert list(opened().generate_tokens(PROMPT[:19], stop=[])) == greedy(Form(), PROMPT[:19])


def test_int8_layers_quantise_their_inputs_as_litert_s_default_kernels_do():
    form = Form(int8=True, prefills=(4,))
    engine = opened(form)._engine
    engine.restore(engine.schedule(PROMPT[:4], LOGITS))
    logits = engine.run((LOGITS, 4, (PROMPT[4],)))
    np.testing.assert_allclose(logits, litert(form, tuple(PROMPT[:5]), 1)[1], atol=1e-4)


def test_a_bare_file_needs_no_tokeniser(tmp_path):
    (tmp_path / "model.tflite").write_bytes(tflite())
    with tflrun.LanguageModel(tmp_path / "model.tflite", device="numpy") as model:
        assert list(model.generate_tokens(np.array(PROMPT[:5]), 4)) == greedy(Form(), PROMPT[:5], 4)
        assert model.statistics.finish_reason == "max_tokens" and not list(model.generate_tokens([1], 0))
        with pytest.raises(tflrun.InputError, match="no tokeniser"):
            model.generate("hello")
    with pytest.raises(tflrun.StateError, match="closed"):
        next(model.generate_tokens([1]))


def test_stop_tokens_and_suppressed_ones_come_from_the_bundle():
    wanted = greedy(Form(), PROMPT[:5], 9)
    model = opened(stop_tokens=[{"token_ids": {"ids": [wanted[4]]}}])
    assert list(model.generate_tokens(PROMPT[:5])) == wanted[: wanted.index(wanted[4])]
    assert model.statistics.finish_reason == "stop"
    assert list(model.generate_tokens(PROMPT[:5], 9, stop=[])) == wanted
    second = np.argsort(litert(Form(), tuple(PROMPT[:5]), 1)[1])[-2]
    assert next(opened(suppress_tokens={"ids": wanted[:1]}).generate_tokens(PROMPT[:5])) == second


def test_a_shared_prefix_is_not_computed_again():
    model = opened()
    for prompt, reused in (PROMPT[:20], 0), (PROMPT[:20], 19), (PROMPT[:17] + [5] * 6, 16), ([5, *PROMPT[1:20]], 0):
        assert list(model.generate_tokens(prompt, 3, stop=[])) == greedy(Form(), prompt, 3)
        assert model.statistics.reused_tokens == reused


@pytest.mark.parametrize("name", ["mask", "ring"])
def test_streams_may_take_turns(name):
    model, prompts = opened(FORMS[name]), (PROMPT[:11], PROMPT[:9] + [4, 5, 6])
    found = zip(*zip(*(model.generate_tokens(prompt, 6, stop=[]) for prompt in prompts)))
    assert list(map(list, found)) == [greedy(FORMS[name], prompt, 6) for prompt in prompts]


@pytest.mark.parametrize("name", ["mask", "recurrent"])
@pytest.mark.parametrize("runs", [1, 2, 4])
def test_ctrl_c_leaves_the_model_usable(name, runs, monkeypatch):
    run, left = SessionCall.__call__, iter(range(runs - 1, -999, -1))

    def interrupted(*arguments):
        run(*arguments)
        if next(left) == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(SessionCall, "__call__", interrupted)
    model = opened(FORMS[name])
    with pytest.raises(KeyboardInterrupt):
        list(model.generate_tokens(PROMPT[:13], stop=[]))
    assert list(model.generate_tokens(PROMPT[:13], 4, stop=[])) == greedy(FORMS[name], PROMPT[:13], 4)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.5, None, None), (2, 5, None), (3, 70, 0.3), (1.5, None, 0.6), (1, 9, 0)]
)
def test_a_token_is_drawn_with_its_probability(temperature, top_k, top_p):
    logits = litert(Form(), (9,), 1)[1].astype(np.float64)
    order = np.argsort(-logits)[:top_k]
    shares = np.exp(logits[order] / temperature)
    kept = np.searchsorted(np.cumsum(shares) / shares.sum(), top_p) + 1 if top_p is not None else len(order)
    expected = dict(zip(order[:kept].tolist(), shares[:kept] / shares[:kept].sum()))
    model, options, draws = opened(), {"temperature": temperature, "top_k": top_k, "top_p": top_p}, 200
    counts = Counter(next(model.generate_tokens([9], 1, [], seed=seed, **options)) for seed in range(draws))
    assert counts.keys() <= expected.keys()
    for token, share in expected.items():
        assert abs(counts[token] - draws * share) <= 4 * np.sqrt(draws * share * (1 - share)) + 1 + (share < 0.01)


def test_a_seed_decides_the_tokens_however_many_are_asked_for():
    model = opened()
    first, other, longer = (
        list(islice(model.generate_tokens([9], count, [], temperature=2, seed=seed), 8))
        for seed, count in ((1, 8), (2, 8), (1, 20))
    )
    assert first == longer != other
    assert list(model.generate_tokens([9], 8, [], temperature=1e-300)) == greedy(Form(), [9], 8)


@pytest.mark.parametrize(
    ("cause", "arguments"),
    {
        "31 tokens.*context holds 30": {"ids": PROMPT[:31]},
        "empty": {"ids": []},
        "300 is outside": {"ids": [300]},
        "-1 is outside": {"ids": [1, -1]},
        "whole numbers": {"ids": "text"},
        "max_tokens": {"max_tokens": -1},
        "temperature": {"temperature": np.nan},
        "top_p": {"top_p": 2},
        "top_k": {"top_k": 0.5},
    }.items(),
)
def test_a_bad_argument_is_named_at_the_call(cause, arguments):
    with pytest.raises(tflrun.InputError, match=cause):
        opened().generate_tokens(**{"ids": [1]} | arguments)


UNUSABLE = {
    "not a language model": lambda: CASES["ADD-float32"].content,
    "separate embedder": lambda: tflite(FORMS["embedder"]),
    "sliding window": lambda: tflite(FORMS["ring"]),
    "only vision_encoder, audio_adapter": lambda: litertlm({"vision_encoder": tflite(), "audio_adapter": tflite()}),
    "cut off": lambda: bundle()[:-100],
    "metadata.*damaged": lambda: archive({"TF_LITE_PREFILL_DECODE": tflite(), "METADATA": b"\x0a\x7f"}),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_an_unusable_file_is_named(cause):
    with pytest.raises(tflrun.Error, match=cause):
        tflrun.LanguageModel(UNUSABLE[cause](), device="numpy")
