"""Tokenisers, chat templates, `generate` and the commands around it."""

import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import tflrun
from commands import as_json, python, run
from tflrun.cli import main
from tflrun.language import template, tokenizer
from tools.bundles import archive
from tools.language_models import END, START, TEMPLATE, Form, bundle, sentencepiece, tflite, tokenizer_json

FORM = Form(context=120, prefills=(16,))
HELLO = [{"role": "user", "content": "the cat"}]
RENDERED = "<s><turn>user:the cat</s><turn>assistant:"
TOKENIZERS = {
    "json": lambda: tokenizer.JsonTokenizer(tokenizer_json()),
    "sentencepiece": lambda: tokenizer.SentencePieceTokenizer(sentencepiece()),
}


def opened(**parts):
    return tflrun.LanguageModel(bundle(FORM, **parts), device="numpy")


@pytest.fixture(scope="module")
def model():
    with opened() as model:
        yield model


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLRUN_DEVICE", "numpy")
    (tmp_path / "tiny.litertlm").write_bytes(bundle(FORM))
    return tmp_path / "tiny.litertlm"


def test_a_text_is_a_user_s_message_and_the_answer_is_the_decoded_tokens(model):
    ids = TOKENIZERS["json"]().encode(RENDERED)
    parts = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    assert model.encode("the cat") == model.encode(HELLO) == model.encode(parts) == ids and ids[:2] == [0, 2]
    assert model.encode("the cat", raw=True) == [0, 260, 264]
    pieces = list(model.generate("the cat", 30))
    assert len(pieces) > 5 and "".join(pieces) == model.decode(model.generate_tokens(ids, 30))


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_stream_has_whole_characters_and_its_spaces(kind):
    inner, text = TOKENIZERS[kind](), "the cat sat 猫 🐈 on the mat"
    assert "".join(pieces := list(tokenizer.stream(inner, inner.encode(text)))) == text and "🐈" in pieces
    first, rest = (ids := inner.encode("the cat"))[:1], ids[1:]
    assert "".join(tokenizer.stream(inner, [*rest, 10**6], first)) == " cat"


def test_a_stop_text_may_span_tokens(model):
    assert "".join(tokenizer.until(["a<", "b <e", "nd", "> c"], ["<end>"])) == "a<b "
    assert "".join(tokenizer.until(["a<", "e"], ["<end>"])) == "a<e"
    whole = "".join(model.generate("the cat", 30))
    stopped = opened(stop_tokens=[{"token_str": whole[6:9]}, {"token_str": END}])
    assert "".join(stopped.generate("the cat", 30)) == whole[:6] and stopped.statistics.finish_reason == "stop"


def test_the_exporter_s_stop_texts_are_one_token_and_keep_the_punctuation():
    codec = opened(stop_tokens=[{"token_str": f"{mark}{END}\n"} for mark in ("", ".", " ")])._codec
    assert (codec.stop_ids, codec.stop_texts) == ([1], [])


def test_the_older_template_is_text_around_each_turn():
    roles = {
        "user": {"prefix": "<turn>user:", "suffix": END},
        "model": {"prefix": "<turn>assistant:", "suffix": END},
    }
    model = opened(jinja_prompt_template="", prompt_templates=roles)
    assert model.encode("the cat") == TOKENIZERS["json"]().encode(RENDERED)


def test_a_task_archive_has_sentencepiece_and_mediapipe_s_parameters():
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    said = field(5, b"<turn>") + field(6, b"<s>") + field(8, field(2, b"user </s>") + field(3, b"<turn>"))
    members = {"TF_LITE_PREFILL_DECODE": tflite(FORM), "TOKENIZER_MODEL": sentencepiece(), "METADATA": said}
    model = tflrun.LanguageModel(archive(members), device="numpy")
    ids = model.encode("cat")
    assert (ids[0], ids[-1], model.stop_tokens) == (1, 3, [3]) and 2 in ids
    assert "".join(model.generate("cat", 9)) == model.decode(model.generate_tokens(ids, 9)) != ""


@pytest.mark.parametrize("name", ["", "tokenizer.json"])
def test_a_tokeniser_s_folder_gives_the_template_and_the_stop_tokens(name, tmp_path):
    config = {"bos_token": {"content": START}, "eos_token": END, "chat_template": TEMPLATE, "pad_token": None}
    (tmp_path / "tokenizer.json").write_bytes(b"\xef\xbb\xbf" + tokenizer_json())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2]}')
    model = tflrun.LanguageModel(tflite(FORM), tmp_path / name, device="numpy")
    assert model.encode(HELLO) == TOKENIZERS["json"]().encode(RENDERED) and model.stop_tokens == [2, 1]


HOSTILE = {
    "SecurityError": "{{ ''.__class__.__mro__[1].__subclasses__() }}",
    "TemplateSyntaxError": "{% if %}",
    "no loader": "{% include 'other.txt' %}",
    "MemoryError": "{{ 'a'.ljust(2 * 10 ** 9) }}",
    "ran for over": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_a_template_is_confined(cause, monkeypatch):
    monkeypatch.setattr(template, "_SECONDS", 0.2 if cause == "ran for over" else 60)
    with pytest.raises(tflrun.ModelError, match=cause):
        template.Template(HOSTILE[cause]).render()


def test_what_cannot_be_answered_is_named(model, tmp_path, monkeypatch, caplog):
    for cause, prompt in {
        "no tools": [{"role": "tool", "content": ""}],
        "not image": [{"role": "user", "content": [{"type": "image", "path": "cat.png"}]}],
        "list of messages": [1, 2],
        "context holds 120": "x" * 120,
        "cannot read the prompt": "\udcff",
    }.items():
        with pytest.raises(tflrun.Error, match=cause):
            model.generate(prompt)
    with pytest.raises(tflrun.InputError, match="no chat template"):
        opened(jinja_prompt_template="").generate(HELLO)
    with pytest.raises(tflrun.InputError, match="cannot read the tokeniser"):
        opened(tokenizer_json=b"{}").generate("a")
    with pytest.raises(tflrun.InputError, match=r"no tokenizer\.json"):
        tflrun.LanguageModel(tflite(), tmp_path, device="numpy").generate("a")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    model = opened(models={"vision_encoder": tflite()})
    assert "vision_encoder" in caplog.text and len(list(model.generate_tokens([5], 3))) == 3
    with pytest.raises(tflrun.InputError, match="`text` extra"):
        model.generate("a")


def test_generate_streams_safe_text_and_says_how_it_ended(path, model):
    facts = as_json("generate", path, "the cat", "--max-tokens", 30, "--temperature", 2, "--seed", 5)
    assert facts["text"] == "".join(model.generate("the cat", 30, 2, seed=5)) and facts["decode_tokens_per_s"] > 0
    result = run("generate", path, "x" * 99, "--raw")
    assert "context of 120 tokens is full" in result.stderr and "21 tokens at" in result.stderr
    assert result.stdout.strip() and result.stdout.replace("\n", "").replace("\t", "").isprintable()
    assert "context holds 120" in run("generate", path, "x" * 200, status=2).stderr


def test_chat_remembers_until_it_is_reset(path):
    result = CliRunner().invoke(
        main, ["chat", str(path), "--max-tokens", "4"], input="hi\n\nhi\n/reset\nhi\n/exit\nhi\n"
    )
    first, second, third = (int(line.split()[-1].rstrip(".")) for line in result.stderr.splitlines())
    assert result.exit_code == 0 and first == third < second


def test_chat_goes_on_after_ctrl_c(path):
    waiting = """
import time, tflrun.cli, tflrun.language.model as m
generate = m.LanguageModel.generate
def slow(self, messages, **options):
    if messages[-1]["content"] == "wait":
        yield "ready\\n"
        time.sleep(60)
    time.sleep(2 * tflrun.cli._GRACE_SECONDS)
    yield from generate(self, messages, **options)
m.LanguageModel.generate, tflrun.cli._GRACE_SECONDS = slow, 0.5
tflrun.cli.main()"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(**python("-c", waiting, "chat", path, "--max-tokens", 4), **pipes) as process:
        print("wait", file=process.stdin, flush=True)
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        errors = process.communicate("hi\n", 60)[1]
    assert process.returncode == 0 and "Stopped.\n4 tokens at" in errors


def test_bench_gives_prefill_and_decode_rates(path):
    facts = as_json("bench", path, "--runs", 1)
    assert (facts["prompt_tokens"], facts["decode_tokens"]) == (60, 60)
    assert min(facts[key] for key in ("prefill_tokens_per_s", "decode_tokens_per_s", "latency_us")) > 0


def test_bench_takes_a_bundle_with_a_separate_embedder(path):
    path.write_bytes(bundle(Form(embedder=(1,), prefills=(4,), context=8)))
    assert as_json("bench", path, "--runs", 1)["decode_tokens_per_s"] > 0
    assert "several models" in run("bench", path, "--compare", status=2).stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_renders_in_a_process_of_its_own():
    shared = template.Template("{{ x }}")
    parents = shared._process.pid
    if not (child := os.fork()):
        right = shared.render(x=1) == "1" and shared._process.pid != parents
        shared.close()
        os._exit(0 if right else 1)
    assert os.waitpid(child, 0)[1] == 0 and shared.render(x=2) == "2" and shared._process.pid == parents
