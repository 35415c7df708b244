"""Sound over time: windows, the answer for the whole, other encodings, and recordings that break."""

import json
import pickle
import sys
import tracemalloc
import wave
from pathlib import Path

import av
import numpy as np
import pytest

import tflrun
from commands import as_json, echo, in_scratch_folder, run  # noqa: F401
from media_files import write_sound, write_video
from tflrun.tasks.feeding import Feeder
from tools.builder import Builder, Tensor, const, pack
from tools.metadata_writer import tensor

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
STEPS = np.arange(10) / 16  # exact in 16 bits
NOISE = np.random.default_rng(0).integers(-8000, 8000, 40_000) / 32768


def values(answer):
    return answer["outputs"][0]["values"]


def heard(model, sound, *options, status=0):
    """The windows that an echo got, as rows."""
    run(model, sound, *options, "--output", "out.npz", status=status)
    return np.load("out.npz")["windows/out0"]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("hop", "starts"),
    [([], [0, 4, 8]), (["--hop", 0.3], [0, 3, 6]), (["--hop", 0.25], [0, 2, 5, 8]), (["--hop", 0.9], [0, 9])],
)
def test_a_long_sound_is_cut_into_windows(hop, starts, batch):
    answer = as_json(echo(Tensor(shape=(1, 4))), write_sound("a.wav", STEPS, 10), *hop, "--batch-size", batch)
    assert [(x["start"], x["end"]) for x in answer["windows"]] == [(i / 10, min(i + 4, 10) / 10) for i in starts]
    windows = [np.pad(STEPS, (0, 4))[i : i + 4].tolist() for i in starts]
    assert [values(x) for x in answer["windows"]] == windows
    assert values(answer) == pytest.approx(np.average(windows, 0, [min(10 - i, 4) for i in starts]))
    assert {"model", "device", "notes", "task"} < answer.keys()


def test_a_sound_that_fits_the_input_has_no_windows_unless_lines_are_asked_for():
    model, sound = echo(Tensor(shape=(10,))), write_sound("a.wav", STEPS, 10)
    assert "windows" not in as_json(model, sound)
    run(model, sound, "--output", "out.jsonl")
    assert values(line := json.loads(Path("out.jsonl").read_text())) == STEPS.tolist() and line["end"] == 1


def test_an_input_of_open_length_takes_all_or_a_hop():
    model, sound = echo(Tensor(shape=(5,), signature=(-1,))), write_sound("a.wav", STEPS, 10)
    assert heard(model, sound, "--hop", 0.5).tolist() == STEPS.reshape(2, 5).tolist()
    assert Feeder(tflrun.load(model).inputs, follow="long").sample(Path(sound)).arrays[0].tolist() == STEPS.tolist()


def test_the_terminal_shows_a_timeline_and_sigmoid_gives_scores():
    logits = np.array([[0.5, -0.5, 0], [0.25, 0, 0], [-0.75, 0, 0.75]])
    arguments = echo(Tensor(shape=(1, 3))), write_sound("a.wav", logits.ravel(), 3), "--labels", "labels.txt"
    rows = [line.split() for line in run(*arguments).stdout.splitlines()[1:3]]
    assert rows == [
        ["0:00.00", "-", "0:02.00", "0.38", "####", "red"],
        ["0:02.00", "-", "0:03.00", "0.75", "########", "blue"],
    ]
    answer, scores = as_json(*arguments, "--sigmoid"), 1 / (1 + np.exp(-logits))
    for own, expected in zip([answer, *answer["windows"]], [scores.mean(axis=0), *scores], strict=True):
        assert {x["index"]: x["score"] for x in own["outputs"][0]["top"]} == pytest.approx(dict(enumerate(expected)))
    assert "not for the task 'detect'" in run(*arguments, "--sigmoid", "--task", "detect", status=2).stderr


def test_a_quantised_output_s_mean_keeps_its_type_and_an_index_has_none():
    sound = write_sound("a.wav", [0.25, 0.75], 10)
    assert values(as_json(echo(Tensor("int8", (1,), scale=1 / 64, zero=3)), sound)) == [35]
    answer = as_json(echo(Tensor("int16", (1,))), sound)
    assert values(answer) == [8192] and "has no mean" in answer["notes"][-1]


@pytest.mark.parametrize(("old", "new"), [(44100, 16000), (48000, 16000), (8000, 22050), (11127, 16000)])
def test_a_long_sound_is_resampled_without_seams(old, new):
    time = np.arange(7 * old) / old
    tones = 0.4 * np.sin(2 * np.pi * 997 * time) + 0.3 * np.sin(2 * np.pi * 15000 * time) * (old > 30000)
    sound = write_sound("a.wav", np.stack([tones, tones], axis=1), old)
    got = heard(echo(Tensor(shape=(new,)), inputs=[tensor(audio=(1234, 1))]), sound, "--rate", new).ravel()
    assert len(got) == 7 * new
    assert np.abs(got - 0.4 * np.sin(2 * np.pi * 997 * np.arange(7 * new) / new))[500:-500].max() < 1e-3


@pytest.mark.parametrize(
    ("name", "codec", "error"), [("a.flac", None, 0), ("a.wav", "pcm_mulaw", 0.01), ("a.mp3", None, 0.05)]
)
def test_other_encodings_give_the_same_windows(name, codec, error):
    tone = np.round(8192 * np.sin(np.arange(16000) / 5)) / 32768
    write_sound(name, np.stack([tone, tone], axis=1), codec=codec), Path(name).rename("misnamed.png")
    got = heard(echo(Tensor(shape=(4000,))), "misnamed.png").ravel()
    with av.open("misnamed.png") as container:  # an MP3 file by PyAV 19 starts with some of its codec's delay
        stored = sum(frame.samples for frame in container.decode(audio=0))
    assert len(got) == -(-stored // 4000) * 4000
    assert np.abs(got[stored - len(tone) : stored] - tone)[200:-200].max() <= error


def test_a_tag_that_is_not_utf_8_does_no_harm():
    tone = np.round(8192 * np.sin(np.arange(8000) / 5)) / 32768
    content = Path(write_sound("a.flac", tone)).read_bytes()
    assert b"=Lavf" in content
    Path("a.flac").write_bytes(content.replace(b"=Lavf", b"=\xe9\xffvf"))
    assert np.array_equal(heard(echo(Tensor(shape=(4000,))), "a.flac").ravel(), tone)


def test_joined_mp3_files_and_a_wav_file_whose_header_was_never_finished_are_whole():
    model = echo(Tensor(shape=(4000,)))
    Path("both.mp3").write_bytes(Path(write_sound("a.mp3", NOISE)).read_bytes() * 2)
    assert as_json(model, "both.mp3")["windows"][-1]["end"] == pytest.approx(10, abs=0.4)
    content = bytearray(Path(write_sound("a.wav", NOISE)).read_bytes())
    content[4:8] = content[content.index(b"data") + 4 : content.index(b"data") + 8] = bytes(4)
    Path("a.wav").write_bytes(content)
    assert heard(model, "a.wav").ravel().tolist() == NOISE.tolist()


def test_a_model_of_sound_hears_a_video_s_track():
    model, frames = echo(Tensor(shape=(4000,))), np.zeros((3, 16, 16, 3), np.uint8)
    got = heard(model, write_video("a.mp4", frames, sound=np.sin(np.arange(8000) / 5) / 4))
    assert got[1].std() == pytest.approx(0.25 / 2**0.5, rel=0.05)
    assert "no audio track" in run(model, write_video("b.mp4", frames), status=2).stderr


@pytest.mark.parametrize(
    ("name", "codec", "holed"),
    [
        ("a.wav", None, 0),
        ("a.wav", "pcm_alaw", 0),
        ("a.flac", None, 0),
        ("a.flac", None, 1),
        ("a.mp3", None, 0),
        ("a.ogg", "libopus", 0),
    ],
)
def test_a_broken_sound_keeps_its_answers_and_says_where(name, codec, holed):
    model = echo(Tensor(shape=(1, 4000)))
    whole = heard(model, write_sound(name, NOISE, codec=codec), "--rate", 8000)
    content = Path(name).read_bytes()
    middle = len(content) * 3 // 5
    Path(name).write_bytes(content[:middle] + (bytes(99) + content[middle + 99 :]) * holed)
    kept = heard(model, name, "--rate", 8000, status=2)
    assert 3 < len(kept) < 8 and np.allclose(kept[:-2], whole[: len(kept) - 2], atol=1e-3)
    result = run(model, name, "--json", "--rate", 8000, status=2)
    answer = json.loads(result.stdout)
    where = f"{name} is {'damaged' if holed else 'cut off'} at 0:{answer['windows'][-1]['end']:05.2f}"
    assert where in answer["error"] and where in result.stderr and "outputs" in answer


def test_a_folder_s_long_sounds_have_windows_and_the_hop_is_in_the_digest():
    model = echo(Tensor(shape=(1, 4)))
    Path("in").mkdir(), write_sound("in/a.wav", STEPS[:4], 10), write_sound("in/b.wav", STEPS, 10)
    write_sound("in/c.wav", STEPS[4:8], 10)
    run("batch", model, "in", "--output", "out.jsonl", "--hop", 0.2, "--batch-size", 3)
    a, b, c = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert values(a) + values(c) == STEPS[:8].tolist() and "windows" not in a
    alone = as_json(model, "in/b.wav", "--hop", 0.2)
    assert (b["windows"], b["outputs"]) == (alone["windows"], alone["outputs"]) and len(b["windows"]) == 4
    plain = tflrun.Predictor(model, precision="exact")
    hopping = pickle.loads(pickle.dumps(plain.with_choices(hop=0.2)))
    assert b["settings"] == hopping.digest != plain.digest


def test_a_streaming_model_keeps_its_state_through_a_recording_and_no_further():
    b = Builder()
    x, total = b.input(Tensor(shape=(1,))), b.op("VAR_HANDLE", [], Tensor("resource", ()), shared_name="total")
    start = b.subgraph(
        [],
        lambda: (
            b.op(
                "ASSIGN_VARIABLE",
                [b.op("VAR_HANDLE", [], Tensor("resource", ()), shared_name="total"), const([0], "float32")],
                [],
            )
            and []
        ),
    )
    b.op("CALL_ONCE", [], [], init_subgraph_index=start)
    y = b.op("ADD", [b.op("READ_VARIABLE", [total], Tensor(shape=(1,))), x], Tensor(shape=(1,)))
    b.op("ASSIGN_VARIABLE", [total, y], [])
    columns = tflrun.Predictor(pack(b.model([y])))({"path": [write_sound("a.wav", STEPS[:4], 10)] * 2})
    for result in columns["result"]:
        assert [values(x)[0] for x in json.loads(result)["windows"]] == STEPS[:4].cumsum().tolist()


def test_memory_does_not_grow_with_the_length(monkeypatch):
    monkeypatch.setattr("tflrun.predictor.timeline._BLOCKS_AHEAD", 1)
    model, peaks = echo(Tensor(shape=(16000,))), []
    for seconds in 2, 300, 1200:
        with wave.open("a.wav", "wb") as file:
            file.setparams((1, 1, 16000, 0, "NONE", ""))
            file.writeframes(bytes(16000 * seconds))
        tracemalloc.start()
        run(model, "a.wav", "--output", "out.jsonl")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(Path("out.jsonl").read_text().splitlines()) == 1200
    assert peaks[2] - peaks[1] < 16000 * 900  # a quarter of the added samples


def test_without_pyav_wav_works_and_the_rest_says_what_to_install(monkeypatch):
    model = echo(Tensor(shape=(4,)))
    names = write_sound("a.flac", NOISE), write_sound("b.wav", NOISE, codec="pcm_mulaw"), write_sound("a.wav", STEPS)
    monkeypatch.setitem(sys.modules, "av", None)
    assert all("pip install 'tflrun[media]'" in run(model, name, status=2).stderr for name in names[:2])
    assert len(as_json(model, "a.wav")["windows"]) == 3


@pytest.mark.parametrize("hop", ["0", "-1", "nan", "inf"])
def test_a_bad_hop_is_refused(hop):
    assert "hop must be" in run(echo(Tensor(shape=(4,))), write_sound("a.wav", STEPS), "--hop", hop, status=2).stderr


def test_yamnet_hears_speech_after_silence(public):
    with wave.open(str(public / "tasks/speech.wav")) as file:
        speech = np.frombuffer(file.readframes(3 * 15600), "<i2") / 32768
    sound = write_sound("a.flac", np.concatenate([np.zeros(15600), speech]), 16000)
    answer = as_json(public / "tasks/yamnet_audio_classifier_with_metadata.tflite", sound)
    labels = [x["outputs"][0]["top"][0]["label"] for x in (answer, *answer["windows"])]
    assert labels == ["Speech", "Silence", "Speech", "Speech", "Speech"]
