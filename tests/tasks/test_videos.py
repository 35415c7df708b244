"""Videos and frames: a line for each, the drawn video, `predict`, and fitting on the device."""

import json
import socket
import sys
import threading
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import tflrun
from commands import COLOURS, ROOT, as_json, echo, in_scratch_folder, run  # noqa: F401
from media_files import write_sound, write_video
from tflrun.predictor.device_fit import DeviceFit
from tflrun.tasks.feeding import Feeder
from tflrun.tasks.media.threads import map_ahead
from tools.builder import Tensor

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
PRIMARIES = np.uint8([[240, 10, 10], [10, 240, 10], [10, 10, 240]])


def flat(classes, shape=(48, 64)):
    return [np.tile(PRIMARIES[i], (*shape, 1)) for i in classes]


def noise(count, shape=(32, 48)):
    return np.random.default_rng(0).integers(0, 256, (count, *shape, 3), np.uint8)


def best(answer):
    return answer["outputs"][0]["top"][0]["index"]


def lines(*arguments, status=0):
    result = run(*arguments, "--output", "out.jsonl", status=status)
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()], result.stderr


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.avi", "h264"), ("a.ts", "h264"), ("a.mkv", "ffv1")])
def test_each_frame_gets_a_line(name, codec):
    classes = [0, 0, 0, 0, 1, 1, 1, 2, 0]
    found, _ = lines(COLOURS, write_video(name, flat(classes), codec), "--batch-size", 4)
    assert [(x["frame"], x["time"], best(x)) for x in found] == [(i, i / 10, c) for i, c in enumerate(classes)]


def test_the_clock_goes_on_where_videos_are_joined():
    Path("both.ts").write_bytes(b"".join(Path(write_video("a.ts", flat([i] * 3))).read_bytes() for i in (0, 2)))
    assert [(x["time"], best(x)) for x in lines(COLOURS, "both.ts")[0]] == [(i / 10, i // 3 * 2) for i in range(6)]


def test_without_an_output_a_video_gives_a_timeline_or_json():
    clip = write_video("a.mp4", flat([0, 0, 2]))
    rows = [line.split() for line in run(COLOURS, clip, "--labels", "labels.txt").stdout.splitlines()[1:]]
    assert [(row[0], row[2], row[-1]) for row in rows] == [
        ("0:00.00", "0:00.20", "red"),
        ("0:00.20", "0:00.30", "blue"),
    ]
    assert [best(x) for x in as_json(COLOURS, clip)["frames"]] == [0, 0, 2]


def test_a_frame_is_answered_as_its_picture_is_and_a_phone_s_video_is_upright():
    model, frames = echo(Tensor(shape=(1, 3, 8, 8))), noise(2)
    run(model, write_video("a.mkv", frames, "ffv1", rotation=90), "--fit", "pad", "--output", "all.npz")
    Image.fromarray(np.rot90(frames[1])).save("frame.png")
    run(model, "frame.png", "--fit", "pad", "--output", "one.npz")
    assert (np.load("all.npz")["frames/out0"][1] == np.load("one.npz")["out0"]).all()


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_an_animation_is_a_video_only_for_those_outputs(name, monkeypatch):
    first, *rest = map(Image.fromarray, flat([1, 2, 0]))
    first.save(name, save_all=True, append_images=rest, duration=[50, 200, 70], lossless=True)
    run(COLOURS, name, "--output", "out.mp4")
    assert [float(x.time) for x in av.open("out.mp4").decode(video=0)] == [0, 0.05, 0.25]
    monkeypatch.setitem(sys.modules, "av", None)
    assert [(x["time"], best(x)) for x in lines(COLOURS, name)[0]] == [(0, 1), (0.05, 2), (0.25, 0)]
    answer = as_json(COLOURS, name)
    assert best(answer) == 1 and "frames" not in answer and "only the first frame" in answer["notes"][0]
    assert "first frame" not in as_json(COLOURS, "green.png")["notes"][0]
    assert "tflrun[media]" in run(COLOURS, name, "--output", "out.mp4", status=2).stderr


def test_the_answers_are_drawn_on_a_video_that_keeps_its_times_and_its_sound():
    clip = write_video("a.mkv", flat([0, 1, 2], (121, 161)), "ffv1", rate=4, sound=np.sin(np.arange(6000) / 5) / 4)
    run(COLOURS, clip, "--output", "out.mp4")
    frames = list(av.open("out.mp4").decode(video=0))
    assert [x.time - frames[0].time for x in frames] == [0, 0.25, 0.5]
    for frame, colour in zip(frames, PRIMARIES):
        pixels = frame.to_ndarray(format="rgb24").astype(int)
        assert pixels.shape == (122, 162, 3) and np.abs(pixels[100, 140] - colour).max() < 8
        assert pixels[:40, :60].min(axis=2).max() > 230 and pixels[:40, :60].max(axis=2).min() < 90  # black on white
    sound = np.concatenate([x.to_ndarray()[0] for x in av.open("out.mp4").decode(audio=0)])
    assert len(sound) >= 6000 and sound[2000:5000].std() == pytest.approx(0.25 / 2**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.flv", {}), ("a.avi", {"codec": "mjpeg"}), ("a.gif", {})],
)
def test_a_video_that_is_cut_off_keeps_its_answers_and_says_where(name, options):
    model, frames = echo(Tensor("uint8", (1, 2, 2, 3))), noise(30)
    if name == "a.gif":
        Image.fromarray(frames[0]).save(name, save_all=True, append_images=map(Image.fromarray, frames[1:]))
    else:
        write_video(name, frames, **options)
    whole, _ = lines(model, name)
    Path(name).write_bytes((content := Path(name).read_bytes())[: len(content) * 2 // 3])
    kept, said = lines(model, name, status=2)
    assert (
        5 < len(kept) < 25
        and kept == whole[: len(kept)]
        and f" at 0:{len(kept) / 10:05.2f}; the {len(kept)} frames" in said
    )
    run(COLOURS, name, "--output", "out.mp4", status=2)
    assert len(list(av.open("out.mp4").decode(video=0))) == len(kept)


def test_a_cut_between_two_frames_is_noticed():
    clip = write_video("a.mp4", noise(9), movflags="faststart")
    Path(clip).write_bytes(Path(clip).read_bytes()[: [packet.pos for packet in av.open(clip).demux()][8]])
    assert "is cut off at" in lines(COLOURS, clip, status=2)[1]


def test_no_frame_behind_damage_is_answered():
    model, clip = echo(Tensor("uint8", (1, 2, 2, 3))), write_video("a.mp4", noise(30))
    whole, _ = lines(model, clip)
    start = [packet.pos for packet in av.open(clip).demux()][15]
    Path(clip).write_bytes((content := Path(clip).read_bytes())[:start] + b"\xff" * 40 + content[start + 40 :])
    kept, said = lines(model, clip, status=2)
    assert 10 < len(kept) < 17 and kept == whole[: len(kept)] and "a.mp4 is damaged at 0:01." in said


def test_a_file_without_a_whole_frame_leaves_the_output_as_it_was():
    Path("out.jsonl").write_text("earlier")
    Path("a.mp4").write_bytes(Path(write_video("a.mp4", noise(9))).read_bytes()[:900])
    assert "a.mp4: its format is MP4" in run(COLOURS, "a.mp4", "--output", "out.jsonl", status=2).stderr
    assert Path("out.jsonl").read_text() == "earlier"


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4"])
@pytest.mark.parametrize(
    "text", ["#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n", "ffconcat version 1.0\nfile '{}'\n"]
)
def test_a_playlist_opens_neither_files_nor_addresses(name, text):
    write_video("part.ts", flat([0, 1, 2]))
    with socket.create_server(("127.0.0.1", 0)) as own:
        own.setblocking(False)
        for place in f"http://127.0.0.1:{own.getsockname()[1]}/part.ts", "part.ts":
            Path(name).write_text(text.format(place))
            assert "holds its own data" in run(COLOURS, name, "--output", "out.jsonl", status=2).stderr
        with pytest.raises(BlockingIOError):
            own.accept()
    if name.endswith(".m3u8") or text.startswith("ffconcat"):
        assert len(list(av.open(name).decode(video=0))) == 3  # PyAV by itself does follow it


def test_a_name_is_a_file_and_never_one_of_ffmpeg_s_protocols():
    write_video("a.ts", flat([0]))
    assert "No such file" in run(COLOURS, "concat:a.ts", status=2).stderr
    Path(write_video("b.ts", flat([2]))).rename("concat:a.ts")
    assert best(as_json(COLOURS, "concat:a.ts")["frames"][0]) == 2


def test_outputs_that_an_input_cannot_give_are_refused():
    clip, sound, model = write_video("a.mp4", flat([0])), write_sound("a.wav", np.zeros(9)), echo(Tensor(shape=(4,)))
    np.save("x.npy", np.zeros(4))
    assert "for a video, --output" in run(COLOURS, clip, "--output", "x.png", status=2).stderr
    assert "would replace the input" in run(COLOURS, clip, "--output", clip, status=2).stderr
    assert "needs a video" in run(model, sound, "--output", "x.mp4", status=2).stderr
    assert "a video or a sound" in run(model, "x.npy", "--output", "x.jsonl", status=2).stderr
    assert "name the --task" in run(COLOURS, clip, "--task", "raw", "--output", "x.mp4", status=2).stderr
    assert "cannot write" in run(COLOURS, clip, "--output", "missing/x.jsonl", status=2).stderr
    assert "is a video" in tflrun.Predictor(COLOURS)({"path": [clip]})["result"][0]
    assert not list(Path().glob("x.[mj]*")) and not list(Path().glob(".*"))


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda self: True, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert "100%" in lines(COLOURS, write_video("a.mp4", flat([0, 1])))[1]


def test_predict_takes_arrays_and_pictures_and_gives_the_command_s_answer():
    predictor, picture = tflrun.Predictor(COLOURS), Image.open(ROOT / "models/balloons.jpg")
    expected = {key: as_json(COLOURS, ROOT / "models/balloons.jpg")[key] for key in ("task", "outputs")}
    pixels = np.asarray(picture)
    for frame in picture, pixels, pixels[..., ::-1].copy()[..., ::-1], np.asarray(picture.convert("RGBA")):
        assert predictor.predict(frame) == expected
    assert predictor.predict(np.asarray(picture.convert("L"))) == predictor.predict(picture.convert("L"))
    for wrong in pixels / 255, pixels[None], pixels.transpose(2, 0, 1), pixels[:0], "photo.jpg", None:
        with pytest.raises(tflrun.InputError, match="a frame must be"):
            predictor.predict(wrong)


def test_predict_many_streams_from_a_reused_buffer_and_answers_up_to_a_failure():
    buffer, taken = np.zeros((8, 8, 3), np.uint8), []

    def camera():
        for i in range(7):
            buffer[:] = PRIMARIES[i % 3]
            taken.append(i)
            yield buffer
        raise OSError("unplugged")

    answers = tflrun.Predictor(COLOURS, batch_size=4).predict_many(camera())
    assert best(next(answers)) == 0 and len(taken) == 4
    assert [best(next(answers)) for _ in range(6)] == [1, 2, 0, 1, 2, 0]
    with pytest.raises(OSError, match="unplugged"):
        next(answers)


def test_reading_ahead_is_bounded_and_ends_its_threads():
    before, numbers = threading.active_count(), iter(range(1000))
    results = map_ahead(abs, numbers, 4)
    assert [next(results), next(results)] == [0, 1]
    results.close()
    assert next(numbers) < 10 and threading.active_count() <= before + 1
    with pytest.raises(ZeroDivisionError):
        list(map_ahead(abs, (1 / x for x in (1, 0)), 4))


@pytest.mark.parametrize(
    ("spec", "shape", "options"),
    [
        (Tensor(shape=(1, 3, 9, 13)), (50, 37), {"fit": "pad", "mean": [1, 2, 3], "std": [4, 5, 6]}),
        (Tensor("int8", (1, 21, 15, 1), scale=0.01), (11, 40), {"fit": "crop", "mean": 128}),
    ],
)
def test_opencl_fits_frames_to_the_host_s_bits(spec, shape, options, device, monkeypatch):
    feeder, frames = Feeder(tflrun.load(echo(spec)).inputs, **options), noise(6, shape)
    expected = [feeder.pixels[0].array(Image.fromarray(frame), feeder.fit)[:2] for frame in frames]
    fit = DeviceFit(device, feeder.pixels[0], feeder.fit, 6)
    viewports = [fit.put(row, frame) for row, frame in enumerate(frames[:4])]
    monkeypatch.setattr(feeder.pixels[0], "array", None)  # from now on the kernels have to do it
    viewports += [fit.put(row, frames[row]) for row in (4, 5)]
    assert np.array_equal(fit.finished().get(), [x for x, _ in expected]) and viewports == [x for _, x in expected]


def test_opencl_answers_frames_of_mixed_sizes_as_numpy_does(device, monkeypatch):
    monkeypatch.setattr("tflrun.predictor.frames._FITTING_DEVICES", (device.kind,))
    model, frames = echo(Tensor("uint8", (1, 2, 2, 3)), Tensor(shape=(2,))), [*noise(5), *noise(1, (3, 3)), *noise(2)]
    expected = [tflrun.Predictor(model).predict(frame) for frame in frames]
    predictor = tflrun.Predictor(model, device=device, batch_size=3)
    assert list(predictor.predict_many(frames)) == expected == [predictor.predict(frame) for frame in frames]
    assert len({json.dumps(answer) for answer in expected}) > 4
