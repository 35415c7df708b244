"""Text models through the interfaces and the commands. Their operators have conformance cases."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tflrun
from cases import CASES
from cases.base import Recipe
from cases.strings import classifier, find, once
from commands import as_json, in_scratch_folder  # noqa: F401
from support import allocated, assert_matches, litert_interpreter, oracle, ours
from tflrun.ops import REGISTRY
from tflrun.verify.compare import compare
from tools.builder import Tensor, const, pack

WORDS = np.array([["elm", "fir", "oak"]])


def text_model():
    r = Recipe(0)
    x = r.input(Tensor("string", (1, 1), signature=(1, -1), name="words"))
    scores, name = classifier(r, x)
    r.signature("serve", {"words": x}, {"scores": scores, "name": name})
    return r.finish([scores, name])


def trees(shape=(3,)):
    r = Recipe(0)
    once(r, (const([b"oak", b"elm"], "string"), const([4, 9], "int64")))
    return r.finish(find(r, r.input(Tensor("string", shape)), const(-1, "int64")))


def expected():
    results = litert_interpreter(text_model()).get_signature_runner()(words=WORDS)
    return [results["scores"], results["name"]]


@pytest.mark.parametrize("kind", ["U", "S", "O"])
def test_an_input_takes_text_bytes_or_objects(kind, backend):
    assert ours(trees(), [WORDS[0].astype(kind)], backend)[0].tolist() == [9, -1, 4]


def test_details_and_forms_are_those_of_litert(backend):
    r = Recipe(0)
    content = r.finish(r.op("GATHER", [r.input(Tensor("string", (2,))), const(1)]))
    here, there = allocated(content, backend), litert_interpreter(content)
    assert [x["dtype"] for x in here.get_tensor_details()] == [x["dtype"] for x in there.get_tensor_details()]
    feed = [np.array(["oak", "tr\u00e4d"])]
    (result,), (standard,) = ours(content, feed, backend), oracle(content, feed)
    assert (type(result), result.dtype, result.tolist()) == (type(standard), standard.dtype, "tr\u00e4d".encode())


def test_a_signature_runner_and_load_take_any_number_of_words(backend):
    results = tflrun.Interpreter(model_content=text_model(), device=backend).get_signature_runner()(words=WORDS)
    assert_matches([results["scores"], results["name"]], expected())
    assert_matches([*tflrun.load(text_model(), device=backend)(["elm", "fir", "oak"]).values()], expected())


def test_each_sample_of_a_batch_has_its_own_words(backend):
    model = tflrun.load(trees((1, 2)), device=backend, batch_size=2)
    assert model([["oak", "ash"], ["elm", "oak"]]).tolist() == [[4, -1], [9, 4]]


@pytest.mark.parametrize(("value", "message"), [(np.zeros(3), r"must be string\[3\]"), ([None] * 3, "bytes or str")])
def test_what_is_no_string_is_refused(value, message):
    interpreter = allocated(trees(), "numpy")
    with pytest.raises(tflrun.InputError, match=message):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], value)


def test_a_table_that_was_never_filled_raises():
    r = Recipe(0)
    content = r.finish(find(r, r.x("string", (2,)), const(-1, "int64")))
    with pytest.raises(tflrun.OperatorError, match="nothing has been imported"):
        ours(content, r.feed, "numpy")


@pytest.mark.parametrize("header", [[9, 16, 19, 22], [2, 16, 99, 22], [-1, 16, 19, 22], [1, 16, 19, 22]])
def test_a_damaged_list_of_strings_is_refused(header):
    r = Recipe(0)
    model = r.model(r.op("GATHER", [const([b"oak", b"elm"], "string"), r.parameter([0])]))
    model.buffers[1].data = np.frombuffer(np.int32(header).tobytes() + b"oakelm", np.uint8)
    with pytest.raises(tflrun.ModelError, match="damaged"):
        tflrun.Interpreter(model_content=pack(model), device="numpy")


def test_strings_that_differ_fail_a_comparison():
    words = np.array([b"oak", b"elm"], object)
    assert compare(words, words.copy(), 1).passed
    assert "b'elm' against b'oak'" in str(compare(words[::-1], words, 1))


@pytest.mark.usefixtures("in_scratch_folder")
def test_the_commands_take_a_text_file_and_keep_the_numbers_on_the_device(device):
    Path("text.tflite").write_bytes(text_model())
    Path("words.txt").write_bytes("\ufeffelm\r\nfir\r\noak\r\n".encode())
    scores, name = as_json("text.tflite", "words.txt", "--output", "out.npz")["outputs"]
    assert np.allclose(scores["values"], expected()[0].ravel(), atol=1e-5)
    assert (name["dtype"], name["values"]) == ("string", [expected()[1].item().decode()])
    assert np.load("out.npz")[name["name"]].tolist() == expected()[1].tolist()
    for files in ([], ["words.txt"]):
        facts = as_json("inspect", "text.tflite", *files, "--device", device.name)
        assert facts["host_operators"] == ["HASHTABLE_FIND", "GATHER"]
    assert "FULLY_CONNECTED" in str(facts["steps"])


def test_check_compares_strings_and_names_a_wrong_lookup(monkeypatch):
    case = CASES["HASHTABLE-both-ways-string"]
    assert tflrun.check(case.content, case.feed, device="numpy")
    spoiled = replace(
        REGISTRY["HASHTABLE_FIND"], reference=lambda op, table, keys, default: np.resize(default, keys.shape)
    )
    monkeypatch.setitem(REGISTRY, "HASHTABLE_FIND", spoiled)
    assert tflrun.check(text_model(), device="numpy").first_difference.operator == "HASHTABLE_FIND"
