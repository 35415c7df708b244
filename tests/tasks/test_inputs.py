"""Pictures, sounds, arrays and labels, as users have them."""

import io
import struct
import subprocess
import tracemalloc
import wave
import zipfile
import zlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageOps

from commands import COLOURS, as_json, echo, in_scratch_folder, python, received, run  # noqa: F401
from tflrun.cli.feed import Request
from tflrun.errors import InputError, Invalid
from tflrun.loader import load_file
from tflrun.metadata import labels, reader
from tools.builder import Builder, Tensor
from tools.metadata_writer import tensor

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
BYTES, FLOATS = Tensor("uint8", (1, 4, 4, 3)), Tensor("float32", (1, 4, 4, 3))
ORANGE = 204, 102, 0


def flat(mode="RGB", colour=ORANGE):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("picture", "options", "expected"),
    [
        (flat(), {"format": "AVIF", "quality": 100, "subsampling": "4:4:4"}, ORANGE),
        (flat(), {"format": "PPM"}, ORANGE),
        (flat().convert("P"), {"format": "GIF"}, ORANGE),
        (flat(), {"format": "BMP"}, ORANGE),
        (flat(), {"format": "WEBP", "lossless": True}, ORANGE),
        (flat(), {"format": "JPEG", "progressive": True, "quality": 100}, ORANGE),
        (flat().convert("CMYK"), {"format": "JPEG", "quality": 100}, ORANGE),
        (flat().convert("P"), {"format": "PNG"}, ORANGE),
        (flat("P", 0), {"format": "PNG", "transparency": 0}, (255, 255, 255)),
        (flat("RGBA", (*ORANGE, 255)), {"format": "PNG"}, ORANGE),
        (flat("RGBA", (*ORANGE, 0)), {"format": "PNG"}, (255, 255, 255)),
        (flat("LA", (0, 128)), {"format": "PNG"}, (127, 127, 127)),
        (flat("L", 90), {"format": "JPEG"}, (90, 90, 90)),
        (flat("1", 1), {"format": "PNG"}, (255, 255, 255)),
        (flat("I;16", 90 * 257), {"format": "PNG"}, (90, 90, 90)),
        (flat("I;16", 90), {"format": "PNG", "transparency": 90}, (255, 255, 255)),
        (flat("I;16B", 90 * 257), {"format": "TIFF"}, (90, 90, 90)),
    ],
)
def test_a_picture_is_read_by_its_content(picture, options, expected):
    picture.save("photo.npy", **options)
    assert np.abs(received(echo(BYTES), "photo.npy")[0] - np.array(expected)).max() <= 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif"])
def test_a_picture_from_a_turned_camera_is_upright(suffix):
    pixels, exif = np.zeros((32, 64), np.uint8), Image.Exif()
    pixels[:, :32], exif[0x0112] = 255, 6
    Image.fromarray(pixels).save(f"turned.{suffix}", exif=exif)
    seen = received(echo(BYTES), f"turned.{suffix}")[0][0]
    assert seen[0].min() > 245 and seen[3].max() < 10


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_every_orientation_is_turned_as_pillow_turns_it(suffix):
    pixels, exif, model = np.arange(16, dtype=np.uint8).reshape(4, 4), Image.Exif(), echo(BYTES)
    for exif[0x0112] in range(1, 9):
        Image.fromarray(pixels).save(f"turned.{suffix}", exif=exif)
        with open(f"turned.{suffix}", "rb") as file:
            expected = ImageOps.exif_transpose(Image.open(file))
        assert np.array_equal(received(model, f"turned.{suffix}")[0][0, ..., 0], expected)


def test_faulty_tags_do_not_cost_the_picture():
    picture, model = Image.fromarray(np.eye(4, dtype=np.uint8)), echo(BYTES)
    turned_and_resolution_as_text = struct.pack("<HHHIIHHI4sI", 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"72", 0)
    for tags, expected in (
        (b"II*\0\x08\0\0\0" + turned_and_resolution_as_text, np.eye(4)[::-1]),
        (b"junk" * 4, np.eye(4)),
    ):
        picture.save("photo.png", exif=b"Exif\0\0" + tags)
        assert np.array_equal(received(model, "photo.png")[0][0, ..., 0], expected)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 3, 4, 5), np.reshape(ORANGE, (3, 1, 1))),
        ((4, 5, 3), ORANGE),
        ((2, 4, 5, 3), ORANGE),
        ((1, 4, 5, 1), 121),
        ((1, 1, 4, 5), 121),
        ((1, 4, 5), 121),
    ],
)
def test_layouts(shape, expected):
    flat().save("photo.png")
    assert np.array_equal(received(echo(Tensor("uint8", shape)), "photo.png")[0], np.broadcast_to(expected, shape))


def test_an_input_of_open_size_takes_the_size_of_the_picture():
    b = Builder()
    Path("open.tflite").write_bytes(
        b.finish(b.op("NEG", [b.input(Tensor(shape=(1, 1, 1, 3), signature=(1, -1, -1, 3)))]))
    )
    assert received("open.tflite", "green.png")[0].shape == (1, 30, 40, 3)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero", "stated", "options", "expected", "said"),
    [
        ("float32", None, 0, None, [], [0.8, 0.4, 0], "assumed"),
        ("float32", None, 0, (127.5, 127.5), [], [0.6, -0.2, -1], "from the metadata"),
        ("float32", None, 0, ([4, 2, 1], [100, 50, 2]), [], [2, 2, -0.5], "mean 4,2,1"),
        ("float32", None, 0, (127.5, 127.5), ["--mean", "0", "--std", "1,2,3"], [204, 51, 0], "as given"),
        ("uint8", 1 / 128, 128, (127.5, 127.5), [], ORANGE, "as they are"),
        ("uint8", 1 / 255, 0, (127.5, 127.5), [], ORANGE, "as they are"),
        ("int8", 1 / 255, -128, None, [], [76, -26, -128], "as they are"),
        ("int8", 0.02, -10, ([104, 52, 50], 50), [], [90, 40, -60], "quantised to int8"),
        ("uint8", 0.5, 10, None, ["--mean", "2", "--std", "4"], [111, 60, 9], "quantised to uint8"),
        ("uint8", 1 / 128, 128, None, ["--std", "1"], [255, 255, 128], "only 2 of 256 levels stay apart"),
        ("uint8", None, 0, None, ["--mean", "128", "--std", "128"], [1, 0, 0], "the input holds 0 to 255"),
        ("int16", 1 / 1000, 0, None, [], [800, 400, 0], "quantised to int16"),
    ],
)
def test_normalisation_is_applied_and_announced(dtype, scale, zero, stated, options, expected, said):
    flat().save("photo.png")
    model = echo(Tensor(dtype, (1, 4, 4, 3), scale, zero), inputs=stated and [tensor("image", *stated)])
    assert received(model, "photo.png", *options)[0][0, 0, 0].tolist() == pytest.approx(expected, abs=1e-6)
    assert said in run(model, "photo.png", *options).stderr


def test_fits():
    stripes = np.repeat([0, 200, 200, 0], 40).astype(np.uint8)
    Image.fromarray(np.tile(stripes, (40, 1))).save("wide.png")
    seen = {
        fit: received(echo(Tensor("uint8", (1, 8, 8))), "wide.png", "--fit", fit)[0][0]
        for fit in ("stretch", "crop", "pad")
    }
    assert seen["stretch"][0, [0, 4, 7]].tolist() == [0, 200, 0] and (seen["crop"] == 200).all()
    assert seen["pad"][:, 4].tolist() == [0, 0, 0, 200, 200, 0, 0, 0]


def write_wav(samples, width=2, rate=8000):
    whole = (np.reshape(samples, (len(samples), -1)) * 2**31).astype("<i4")
    raw = whole[..., None].view(np.uint8)[..., 4 - width :] ^ np.uint8(128 * (width == 1))
    with wave.open("sound.wav", "wb") as file:
        file.setparams((whole.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes(raw.tobytes())
    return "sound.wav"


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_a_wav_file_is_scaled_mixed_and_padded(width):
    sound = write_wav([[0.5, 0], [-0.5, -1], [0.25, 0.25]], width)
    assert received(echo(Tensor(shape=(1, 5))), sound)[0].tolist() == [[0.25, -0.75, 0.25, 0, 0]]
    assert received(echo(Tensor("int16", (1, 4, 2))), sound)[0][0, 1].tolist() == [-16384, -32768]


def test_a_wav_file_of_floats_with_an_extended_header():
    form = struct.pack("<HHIIHHHHIH14x", 0xFFFE, 1, 8000, 32000, 4, 32, 22, 32, 4, 3)
    chunks = b"LIST\1\0\0\0x\0fmt \x28\0\0\0" + form + b"data\x0c\0\0\0" + np.float32([0.5, -1, 1]).tobytes()
    Path("sound.wav").write_bytes(b"RIFF\0\0\0\0WAVE" + chunks)
    assert received(echo(Tensor(shape=(3,))), "sound.wav")[0].tolist() == [0.5, -1, 1]
    assert "cut to 2 samples" in run("check", echo(Tensor(shape=(2,))), "sound.wav").stderr


def test_a_sound_is_resampled_to_the_rate_in_the_metadata():
    time = np.arange(480) / 48000
    sound = write_wav(0.5 * np.sin(2 * np.pi * 1000 * time) + 0.3 * np.sin(2 * np.pi * 15000 * time), rate=48000)
    seen = received(echo(Tensor(shape=(160,)), inputs=[tensor(audio=(16000, 1))]), sound)[0]
    assert np.allclose(seen, 0.5 * np.sin(2 * np.pi * 1000 * time[::3]), atol=1e-3)


def test_a_batch_repeats_the_sample_in_the_files():
    model = echo(Tensor("uint8", (1, 4, 4)), Tensor(shape=(1, 3)), Tensor(shape=(2,)))
    np.save("x.npy", [1.0, 2.0])
    request = Request(Path(model), ["green.png", write_wav([0.5, 0, -0.5]), "x.npy"], batch_size=2)
    picture, sound, array = request.model.run(request.read()[1])
    assert picture.shape == (2, 4, 4) and sound.tolist() == [[0.5, 0, -0.5]] * 2 and array.tolist() == [[1, 2]] * 2


def test_files_find_their_inputs():
    model, one, two = echo(Tensor(shape=(2,), name="a"), Tensor(shape=(2,), name="x/b:0")), [1.0, 1.0], [2.0, 2.0]
    np.save("1.npy", one), np.save("k=2.npy", two), np.savez("order.npz", one, two)
    np.savez_compressed("named.npz", **{"x/b:0": two, "a": one})
    for files in (
        ["1.npy", "k=2.npy"],
        ["k=2.npy", "a=1.npy"],
        ["x/b:0=k=2.npy", "1.npy"],
        ["order.npz"],
        ["named.npz"],
        ["x/b:0=named.npz", "1.npy"],
    ):
        assert np.array_equal(received(model, *files), [one, two]), files
    assert "'x/b:0'" in run(model, "c=1.npy", status=2).stderr
    assert "already" in run(model, "a=1.npy", "a=1.npy", status=2).stderr


def test_a_picture_goes_to_the_input_that_takes_one():
    state, picture = received(echo(Tensor(shape=(1, 7)), BYTES), "green.png")
    assert not state.any() and picture[0, 0, 0].tolist() == [10, 240, 30]


def png_header(width, height):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def zipped(content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


BOASTING = saved(np.zeros(1)).replace(b"(1,), }" + b" " * 11, b"(100000000000,), }")
BAD_FILES = {
    "empty": lambda: b"",
    "truncated": lambda: Path("green.png").read_bytes()[:70],
    "225,000,000 pixels": lambda: png_header(15_000, 15_000),
    "TFLRUN_MAX_PICTURE_PIXELS": lambda: png_header(100_000, 100_000),
    "32-bit values": lambda: flat("I", 200).save("x.tif") or Path("x.tif").read_bytes(),
    "no PNG": lambda: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n",
    "cannot hold": lambda: saved(np.full((4, 4, 3), 1e300)),
    "neither normalised": lambda: saved(np.zeros((4, 4, 3), complex)),
    "cannot hold those values": lambda: saved(np.full((4, 4, 3), 2**24 + 1)),
    "which cannot hold": lambda: saved(np.full((4, 4, 3), 2**60 + 1)),
    "bad: its format is MP3 (audio/mpeg)": lambda: b"ID3\3" + bytes(200),
    "bad: its format is HEIC": lambda: b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(200),
    "ZIP archive, but no .npz": lambda: zipped(b"<xml/>"),
    "too short": lambda: BOASTING,
    "too short for float64": lambda: zipped(BOASTING),
    "allow_pickle": lambda: zipped(saved(np.array([{}]))),
    "TFLRUN_MAX_ARCHIVE_BYTES": lambda: zipped(bytes(2 << 20)),
    "deflate": lambda: zipped(b"", zipfile.ZIP_BZIP2),
    "no waveform fits": lambda: Path(write_wav([0.5])).read_bytes(),
    "WAV file: it is truncated": lambda: Path(write_wav([0.5] * 9)).read_bytes()[:-4],
}


@pytest.mark.parametrize("reason", BAD_FILES)
def test_a_bad_file_is_refused_and_the_output_stays_whole(reason, monkeypatch):
    monkeypatch.setenv("TFLRUN_MAX_ARCHIVE_BYTES", str(1 << 20))
    Path("bad").write_bytes(BAD_FILES[reason]()), Path("out.npz").write_text("earlier")
    assert reason in run(echo(FLOATS), "bad", "--output", "out.npz", status=2).stderr
    assert Path("out.npz").read_text() == "earlier"


def test_the_pixel_limit_is_ours_and_pillow_s_stays_as_it_is(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert received(echo(BYTES), "green.png")[0].any() and Image.MAX_IMAGE_PIXELS == 100
    monkeypatch.setenv("TFLRUN_MAX_PICTURE_PIXELS", "1199")
    assert "1,200 pixels" in run("echo.tflite", "green.png", status=2).stderr


@pytest.mark.parametrize("dtype", ["uint8", "int64", "bool"])
def test_integers_go_to_a_float_input_unchanged(dtype):
    np.save("x.npy", x := np.array([0, 1, 255]).astype(dtype))
    assert received(echo(Tensor(shape=(3,))), "x.npy")[0].tolist() == x.tolist()
    assert "not normalised" in run("echo.tflite", "x.npy").stderr


def test_too_little_memory_names_the_file(monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", Mock(side_effect=MemoryError))
    assert "too little memory to read green.png" in run(COLOURS, "green.png", status=3).stderr


@pytest.mark.parametrize("options", [["--std", "0"], ["--mean", "1,2"], ["--mean", "nan"], ["--mean", "x"]])
def test_bad_normalisation_is_refused(options):
    assert options[0][2:] in run(COLOURS, "green.png", *options, status=2).stderr


@pytest.mark.parametrize(
    "content",
    [
        b"red\ngreen\nblue",
        b"\xef\xbb\xbfred \r\ngreen\r\nblue\r\n\r\n \r\n",
        b"red\rgreen\rblue\r",
        "red\r\ngreen\r\nblue".encode("utf-16"),
        b"\nred\n\ngreen\n\nblue\n",
        b"red\ngreen\nblue\n\nand 255 is to be ignored",
        b"0 red\n1 green\n2 blue\n",
        b"\xef\xbb\xbf  2\tblue\r\n  0\tred\r\n  1\tgreen\r\n",
        b"0:red\n1: green\n2 : blue",
        b"0,red\n1,green\n2,blue",
        b"1. red\n2. green\n3. blue",
        b"label\nred\ngreen\nblue",
        b"red, green, blue",
        b'"red","green","blue"',
    ],
)
def test_label_files(content):
    Path("names").write_bytes(content)
    top = as_json(COLOURS, "green.png", "--labels", "names")["outputs"][0]["top"]
    assert [item["label"] for item in top] == ["green", "blue", "red"]


@pytest.mark.parametrize(
    "names",
    [
        ["0", "1", "2"],
        ["1 euro", "2 euro", "5 euro", "10 euro"],
        ["0-2", "3-9"],
        ["1 finger", "2 fingers", "3 fingers"],
        ["0 to 17", "18 to 64", "65 and over"],
        ["0", "1 person", "2 people"],
        ["7 up", "8 ball"],
        ["0.5 l", "1.5 l"],
        ["[PAD]", "[UNK]", "{noise}"],
        ["!", '"', "#", ",", "-", '"'],
        ["label", "bottle", "cap"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["Level,1", "Level,2", "Level,3"],
        ["class: cat", "class: dog"],
        ["Type 0", "Type 1", "Type 2"],
        ["2:1", "3:2", "4:3"],
    ],
)
def test_numbers_that_belong_to_the_names_stay(names):
    assert labels.parse("\n".join(names).encode(), "") == names


@pytest.mark.parametrize(
    "text",
    [
        'no\n"cat, wild"\ndog',
        '0,no\n1,"cat, wild"\n2,dog',
        "0,no\n1,cat, wild\n2,dog",
        '"cat, wild",1\r\ndog,2\r\nno,0\r\n',
        "dog: 2\nno: 0\ncat, wild: 1",
        'index,mid,display_name\n0,/m/09,no\n2,/m/0y,dog\n1,/m/01,"cat, wild"',
        "sep=;\nOur classes;;\n\nName;Colour;Class ID\ndog;red;2\n;;\nno;tan;0\ncat, wild;grey;1",
        "Nummer\tKlasse\n0\tno\n1\tcat, wild\n2\tdog",
        ',0\n0,no\n1,"cat, wild"\n2,dog',
        "id,name\n0,no\n1,cat, wild\n2,dog",
        "# exported\n# today\ndog 2\nno 0\ncat, wild 1",
        "id name\n0 no\n1 cat, wild\n2 dog",
        "label|text\n2|dog\n0|no\n1|cat, wild",
        "id;name\n4711;no\n815;cat, wild\n42;dog",
        '["no", "cat, wild", "dog"]',
        '{\n "2": "dog",\n "0": "no",\n "1": "cat, wild"\n}',
        '{"dog": 2, "no": 0, "cat, wild": 1}',
        '{"0": ["n01", "no"], "1": ["n02", "cat, wild"], "2": ["n03", "dog"]}',
        '{"size": 3, "id2label": {"0": "no", "1": "cat, wild", "2": "dog"}}',
        '{"categories": [{"id": 2, "name": "dog"}, {"id": 0, "name": "no"}, {"id": 1, "name": "cat, wild"}]}',
        "{0: 'no',\n 1: \"cat, wild\",\n 2: 'dog'}",
        "classes = {0: u'no', 1: u'cat, wild', 2: u'dog'}",
        "0: 'no',\n1: \"cat, wild\",\n2: 'dog'",
        "path: ../data\nnames:\n  0: no\n  1: cat, wild  # rare\n  2: dog",
        "nc: 3\nnames: [no, 'cat, wild', dog]",
        "---\n- no\n- cat, wild\n- dog",
        "item {\n id: 2\n name: 'dog'\n}\nitem { id: 0 name: 'no' }\nitem {\n id: 1\n name: \"cat, wild\"\n}",
    ],
)
def test_tables_and_structured_label_files(text):
    assert labels.parse(text.encode(), "") == ["no", "cat, wild", "dog"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('["a", "b"', "neither JSON"),
        ('{"a": "b"}', "no list under 'names'"),
        ("names: [a, b", "damaged YAML"),
        ("id,name\n0,a\n0,b", "both have the index 0"),
        ("id,name\n0,a\n1,b\nx,c", "in place of an index"),
        ("name,id\na,0\nb, c,1", "more cells than the header"),
        ("k,en,de\n0,cat,Katze\n1,dog,Hund", "call that one 'name'"),
    ],
)
def test_an_unclear_label_file_is_refused(text, reason):
    with pytest.raises(InputError, match=reason):
        labels.parse(text.encode(), "")


def test_the_reader_that_an_error_recommends_needs_no_import():
    code = "import tflrun; print(tflrun.labels.read('labels.txt')[0])"
    assert subprocess.check_output(**python("-c", code)) == "red\n"


def test_numbers_may_have_gaps():
    assert labels.parse(b"0 person\n1 bicycle\n3 hot dog", "") == ["person", "bicycle", "", "hot dog"]


def test_an_output_keeps_its_link_and_its_permissions():
    Path("kept.npz").touch(0o600), Path("out.npz").symlink_to("kept.npz")
    assert received(echo(BYTES), "green.png")[0].any() and Path("out.npz").is_symlink()
    assert Path("kept.npz").stat().st_mode & 0o777 == 0o600
    Path("kept.npz").unlink()
    assert received("echo.tflite", "green.png")[0].any() and Path("kept.npz").is_file()


def test_a_batch_says_how_it_padded_a_sound():
    Path("in").mkdir(), Path(write_wav([0.5] * 3)).rename("in/short.wav")
    run("batch", echo(Tensor(shape=(1, 5))), "in", "--output", "out.jsonl")
    assert "padded with silence to 5 samples" in Path("out.jsonl").read_text()


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"a\nb", "background"), (b"a\nb\nc\nd", "4 labels"), (b"\n", "no labels"), (b"gr\xfcn\nb\nc", "UTF-8")],
)
def test_labels_that_do_not_fit_are_refused(content, reason):
    Path("names").write_bytes(content)
    assert reason in run(COLOURS, "green.png", "--labels", "names", status=2).stderr


def labelled(text):
    return echo(
        Tensor(shape=(1, 2)), inputs=[tensor(mean=1, std=2)], outputs=[tensor(labels="l.txt")], files={"l.txt": text}
    )


def test_a_model_runs_although_its_own_labels_do_not_fit():
    assert "3 labels" in run(labelled("a\nb\nc")).stderr
    Path("in").mkdir(), np.save("in/x.npy", [0.5, 0.5])
    assert "3 labels" in run("batch", "echo.tflite", "in", "--output", "out.jsonl").stderr


def test_an_archive_is_never_unpacked_past_the_limit(monkeypatch, caplog):
    monkeypatch.setenv("TFLRUN_MAX_ARCHIVE_BYTES", str(1 << 20))
    assert "TFLRUN_MAX_ARCHIVE_BYTES" in run(labelled("\n" * (1 << 19)), status=2).stderr
    model = Path(labelled(bytes(32 << 20)))
    assert "unpacks to 33,554,432 bytes" in run(model, status=2).stderr
    head, _, tail = model.read_bytes().rpartition(struct.pack("<I", 32 << 20))
    model.write_bytes(head + struct.pack("<I", 100) + tail)
    tracemalloc.start()
    run(model)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 8 << 20 and "archive is damaged" in caplog.text


def test_damaged_metadata_is_read_or_refused_cleanly():
    content, random, refused = bytes(load_file(labelled("a")).metadata["TFLITE_METADATA"]), np.random.default_rng(0), 0
    for _ in range(600):
        mutant = np.frombuffer(content, np.uint8).copy()
        mutant[random.integers(len(mutant), size=2)] = random.choice([0, 1, 4, 127, 252, 255], 2)
        try:
            assert "inputs" in reader.parse(mutant.tobytes())
        except Invalid:
            refused += 1
    assert 50 < refused < 550
