"""`tflrun batch` and `Predictor`."""

import json
import multiprocessing
import os
import pickle
import re
import resource
import shutil
import signal
import socket
import subprocess
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import tflrun
from cases import CASES
from commands import BALLOONS, COLOURS, ROOT, as_json, echo, in_scratch_folder, process, python, run  # noqa: F401
from tflrun.bulk import cluster
from tflrun.bulk.ledger import Ledger
from tflrun.tasks.feeding import Feeder
from tools.builder import Builder, Tensor, const

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
OUTPUT = Path("results.jsonl")


def photos(count):
    Path("photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (count, 2, 3, 3), np.uint8)):
        Image.fromarray(pixels).resize((30 + number % 7, 20)).save(f"photos/{number:04}.jpg")


def arrays(*feeds):
    Path("photos").mkdir()
    for number, feed in enumerate(feeds):
        np.savez(f"photos/{number}.npz", *feed)


def batch(model, *options, status=0):
    return run("batch", model, "photos", "--output", OUTPUT, *options, status=status)


def lines():
    return [json.loads(line) for line in OUTPUT.read_text().splitlines()]


def assert_as_single_runs(model, *options):
    for line in lines():
        single = as_json(model, Path("photos", line.pop("input")), *options)
        assert {key: single[key] for key in single.keys() - {"model", "device", "notes"}} | {
            key: line[key] for key in ("size", "checksum", "settings")
        } == line


def test_batches_give_the_answers_of_single_runs(backend):
    photos(7)
    batch(
        COLOURS,
        "--batch-size",
        3,
        "--labels",
        "labels.txt",
        "--fit",
        "pad",
        "--device",
        getattr(backend, "name", backend),
    )
    assert [line["input"] for line in lines()] == sorted(os.listdir("photos"))
    assert_as_single_runs(COLOURS, "--labels", "labels.txt", "--fit", "pad")


def test_the_pool_changes_no_answer_and_bad_files_get_a_line():
    photos(150)
    Path("photos/in").mkdir(), Path("photos/in/empty.jpg").touch(), Path("photos/.DS_Store").touch()
    os.mkfifo("photos/pipe"), os.symlink("nowhere", "photos/link"), os.symlink(".", "photos/loop")
    Path("photos/0003.jpg").write_bytes(Path("photos/0003.jpg").read_bytes()[:-60])
    os.rename("photos/0004.jpg", b"photos/caf\xe9\n.jpg")
    first = batch(COLOURS, "--workers", 1)
    assert first.stdout.endswith("5 failed\n") and "0003.jpg as a picture" in first.stderr
    alone = lines()
    assert {line["input"] for line in alone if "error" in line} == {"0003.jpg", "in/empty.jpg", "link", "loop", "pipe"}
    summary = as_json("batch", COLOURS, "photos", "--output", OUTPUT, "--overwrite", "--workers", 2, "--batch-size", 21)
    assert lines() == alone and (summary["inputs"], summary["failed"]) == (154, 5)


def test_masks_in_batches():
    photos(3)
    batch(BALLOONS, "--batch-size", 2)
    assert_as_single_runs(BALLOONS)


@pytest.mark.parametrize(
    "name",
    [
        "variables-int32",
        "IF-then-float32",
        "size-from-arithmetic-float32",
        "TFLite_Detection_PostProcess-fast-few-uint8",
    ],
)
def test_state_branches_and_shapes_from_data_do_not_mix_inputs(name):
    case = CASES[name]
    Path("model.tflite").write_bytes(case.content)
    arrays(case.feed, [x * 2 for x in case.feed], [-x for x in case.feed], case.feed)
    batch("model.tflite", "--batch-size", 2)
    good = [json.dumps(line) for line in lines() if "error" not in line]
    assert len(good) >= 3
    OUTPUT.write_text("\n".join(good))
    assert_as_single_runs("model.tflite")


def test_a_recurrent_layer_starts_anew_for_each_input():
    b, one = Builder(), const([[1]], "float32")
    inputs = [b.input(Tensor(shape=(1, 1))), one, one, const([0], "float32"), Tensor(shape=(1, 1), variable=True)]
    Path("model.tflite").write_bytes(b.finish(b.op("RNN", inputs)))
    model = tflrun.load("model.tflite")
    assert [model([2]).item(), model([2]).item(), model.reset(), model([2]).item()] == [2, 4, None, 2]
    arrays([[1.0]], [[2.0]], [[3.0]])
    batch("model.tflite", "--batch-size", 2)
    assert [line["outputs"][0]["values"] for line in lines()] == [[1], [2], [3]]


def test_an_input_that_fails_in_the_model_spares_its_batch():
    b = Builder()
    Path("model.tflite").write_bytes(
        b.finish(b.op("GATHER", [const([5, 6]), b.input(Tensor("int32", (1,), signature=(-1,)))]))
    )
    arrays([[0]], [[9]], [[1]], [[1, 0]])
    batch("model.tflite", "--batch-size", 3, "--workers", 2)
    assert ["error" in line or line["outputs"][0]["values"] for line in lines()] == [[5], True, [6], [6, 5]]


def test_resuming_after_a_cut_at_every_byte():
    photos(2), Path("photos/bad").touch()
    batch(COLOURS)
    whole, results = OUTPUT.read_bytes(), {line.pop("input"): line for line in lines()}
    for cut in range(len(whole) + 1):
        OUTPUT.write_bytes(whole[:cut])
        with Ledger(Path("photos"), OUTPUT, [results["bad"]["settings"]], resume=True) as ledger:
            assert ledger.resumed == whole[:cut].count(b"\n")
            for name in ledger.pending():
                ledger.add(name, results[name])
        assert OUTPUT.read_bytes() == whole and (ledger.done, ledger.failed) == (3, 1)
    for cut in 0, 1, 12, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) - 1, len(whole):
        OUTPUT.write_bytes(whole[:cut]), batch(COLOURS, "--resume")
        assert OUTPUT.read_bytes() == whole


def test_a_linked_folder_is_entered():
    photos(1), os.rename("photos", "cats"), photos(0), os.symlink("../cats", "photos/cats")
    os.symlink("../photos", "cats/back"), os.symlink("..", "photos/up")
    batch(COLOURS)
    tasks = {line["input"]: line.get("task") for line in lines()}
    assert tasks == {"cats/0000.jpg": "classify", "cats/back": None, "up": None}


def numbers(*values):
    """Files of equal size and time, and a model that gives back what they hold."""
    Path("photos").mkdir(exist_ok=True)
    for name, value in enumerate(values):
        np.save(f"photos/{name}.npy", [value]), os.utime(f"photos/{name}.npy", (0, 0))
    return echo(Tensor("int32", (1,)))


def answers():
    found = sorted(lines(), key=lambda line: line["input"])
    return ["error" if "error" in line else line["outputs"][0]["values"][0] for line in found]


def before_reading(monkeypatch, name, action):
    def sample(feeder, path, sample=Feeder.sample):
        if path.name == name and waiting:
            waiting.pop()()
        return sample(feeder, path)

    waiting = [action]
    monkeypatch.setattr(Feeder, "sample", sample)


def test_resuming_runs_changed_files_again_and_no_copied_ones():
    batch(model := numbers(1, 2, 3))
    first, _, third = OUTPUT.read_text().splitlines()
    numbers(1, 7, 3), os.utime("photos/0.npy")
    summary = as_json("batch", model, "photos", "--output", OUTPUT, "--resume")
    assert (summary["resumed"], summary["changed"], answers()) == (2, 1, [1, 7, 3])
    assert OUTPUT.read_text().splitlines()[:2] == [first, third]


def test_the_output_of_another_folder_with_equal_names_and_sizes_is_refused():
    batch(numbers(1, 2, 3))
    assert "2 changed, such as 1.npy" in batch(numbers(1, 5, 6, 7), "--resume", status=2).stderr
    assert answers() == [1, 2, 3]


def test_retry_runs_the_errors_again_and_keeps_the_other_lines(monkeypatch):
    model = numbers(1, 2, 3)
    with monkeypatch.context() as patch:
        patch.setattr(Feeder, "sample", lambda f, path, own=Feeder.sample: "busy" if path.stem == "1" else own(f, path))
        batch(model)
    earlier = OUTPUT.read_text()
    batch(model, "--resume"), batch(model, "--retry", "--device", "no such card", status=3)
    batch(model, "--retry", "--overwrite", status=2)
    assert OUTPUT.read_text() == earlier and answers() == [1, "error", 3]
    assert batch(model, "--retry").stdout.endswith("0 failed, 2 from earlier\n")
    assert answers() == [1, 2, 3] and OUTPUT.read_text().splitlines()[:2] == earlier.splitlines()[::2]


@pytest.mark.parametrize("mount_point", [False, True])
def test_a_folder_that_goes_away_ends_the_run_and_leaves_no_errors(mount_point, monkeypatch):
    before_reading(monkeypatch, "1.npy", lambda: (os.rename("photos", "away"), mount_point and os.mkdir("photos")))
    assert "photos is missing or empty now; --resume" in batch(numbers(1, 2, 3), status=2).stderr and answers() == [1]
    os.rename("away", "photos"), batch("echo.tflite", "--resume")
    assert answers() == [1, 2, 3]


def test_a_file_that_was_away_is_run_on_resuming(monkeypatch):
    before_reading(monkeypatch, "1.npy", lambda: os.rename("photos/1.npy", "away"))
    batch(model := numbers(1, 2, 3))
    assert answers() == [1, "error", 3]
    os.rename("away", "photos/1.npy"), os.remove("photos/2.npy"), os.symlink("nowhere", "photos/2.npy")
    batch(model, "--resume")
    assert answers() == [1, 2, 3]


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 0), lambda path: os.rename(path, "moved")])
def test_an_output_that_is_lost_during_the_run_is_no_success(harm, monkeypatch):
    before_reading(monkeypatch, "2.npy", lambda: harm(OUTPUT))
    assert f"{OUTPUT} was deleted, moved or changed" in batch(numbers(1, 2, 3), status=2).stderr
    batch("echo.tflite", "--resume")
    assert answers() == [1, 2, 3]


@pytest.mark.parametrize("rewriting", [False, True])
def test_a_full_disk_names_the_output_and_loses_no_line(rewriting):
    batch(model := numbers(1, 2, 3, 4))
    length, limits = OUTPUT.read_bytes().index(b"\n") + 1, resource.getrlimit(resource.RLIMIT_FSIZE)
    numbers(9) if rewriting else os.truncate(OUTPUT, length)
    earlier = OUTPUT.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * length + 20, limits[1]))
    try:
        message = batch(model, "--resume", status=2).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {OUTPUT}: File too large" in message and OUTPUT.read_bytes().startswith(earlier)
    batch(model, "--resume")
    assert answers() == [9 if rewriting else 1, 2, 3, 4]


def test_a_class_beyond_the_labels_is_one_file_s_error_but_labels_that_fit_no_file_end_the_run():
    model = echo(Tensor(shape=(1, 1, 4)), Tensor(shape=(1, 1)), Tensor(shape=(1, 1)))
    arrays(*([[[[0, 0, 1.0, 1]]], [[float(category)]], [[0.9]]] for category in (7, 2, 0)))
    batch(model, "--labels", "labels.txt", "--batch-size", 2)
    odd, *others = lines()
    assert "class 7" in odd["error"] and [line["detections"][0]["label"] for line in others] == ["blue", "red"]
    shutil.rmtree("photos"), photos(2)
    assert "4 classes" in batch(BALLOONS, "--labels", "labels.txt", "--overwrite", status=2).stderr


def test_workers_import_no_script_from_the_current_folder():
    photos(2), Path("select.py").write_text("raise SystemExit(9)")
    Path("bin").mkdir(), Path("bin/main").write_text("import tflrun.cli\nif __name__ == '__main__': tflrun.cli.main()")
    command = python("bin/main", "batch", COLOURS, "photos", "--output", OUTPUT, "--workers", 2)
    command["env"].pop("PYTHONSAFEPATH", None)
    subprocess.run(**command, check=True)
    assert [line["task"] for line in lines()] == ["classify"] * 2


def test_resuming_passes_over_blank_lines():
    photos(2), batch(COLOURS)
    OUTPUT.write_text(OUTPUT.read_text().splitlines()[0] + "\r\n\r\n")
    assert "1 from earlier" in batch(COLOURS, "--resume").stdout and OUTPUT.read_text().count("input") == 2


def test_decoding_starts_before_the_device_opens(monkeypatch):
    workers = []
    monkeypatch.setattr("tflrun.predictor.choose_device", lambda _: workers.extend(multiprocessing.active_children()))
    photos(16), batch(COLOURS, "--workers", 2)
    assert len(workers) == 2 and len(lines()) == 16


@pytest.mark.parametrize("kind", [signal.SIGKILL, signal.SIGINT])
def test_resuming_after_an_interruption(kind):
    photos(200)
    script = """
import signal, time, tflrun.bulk.ledger as module
from tflrun.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored

def add(ledger, *line, add=module.Ledger.add):
    add(ledger, *line)
    if ledger.done == 30:
        print("halfway", flush=True)
        time.sleep(600)

module.Ledger.add = add
main()
"""
    command = python("-c", script, "batch", COLOURS, "photos", "--output", OUTPUT, "--workers", 2)
    with subprocess.Popen(**command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as child:
        try:
            assert child.stdout.readline() == "halfway\n"
            assert "another run" in batch(COLOURS, "--resume", status=2).stderr
            (os.killpg if kind == signal.SIGINT else os.kill)(child.pid, kind)
            assert "Traceback" not in child.communicate(timeout=60)[1]  # the pipes close when the last worker ends
        finally:
            child.kill()
    assert child.returncode == (130 if kind == signal.SIGINT else -kind) and len(lines()) == 30
    assert "30 from earlier" in batch(COLOURS, "--resume", "--workers", 1).stdout
    assert [line["input"] for line in lines()] == sorted(os.listdir("photos"))


@pytest.mark.parametrize(
    ("options", "earlier", "reason"),
    [
        ([], None, "--resume"),
        (["--resume", "--fit", "crop"], None, "other options"),
        (["--resume"], "my notes", "line 1"),
        (["--resume"], '{"input": "elsewhere.jpg"}\n', "none of the inputs"),
        (["--overwrite", "--task", "detect"], None, "needs boxes"),
        (["--overwrite", "--device", "no such card"], None, "no such card"),
    ],
)
def test_a_refused_run_leaves_the_output_whole(options, earlier, reason):
    photos(2), batch(COLOURS)
    OUTPUT.write_text(earlier := earlier or OUTPUT.read_text())
    assert reason in batch(COLOURS, *options, status=3 if "--device" in options else 2).stderr
    assert OUTPUT.read_text() == earlier


def test_a_folder_must_be_there_and_hold_files():
    assert "No such file" in batch(COLOURS, status=2).stderr
    photos(0)
    assert "no files" in batch(COLOURS, status=2).stderr
    os.rename("green.png", "photos/green.png")
    assert "needs boxes" in batch(COLOURS, "--task", "detect", status=2).stderr and not OUTPUT.exists()


def test_memory_does_not_grow_with_the_number_of_files():
    """By less than the length of a name. So many files outweigh the 230 kB that Python's attribute cache can hold."""
    model, peaks = echo(Tensor(shape=(1, 3))), []
    np.save("x.npy", np.zeros(3)), photos(0)
    for count in 1, 200, 3200:  # the first run only imports
        for number in range(len(os.listdir("photos")), count):
            os.link("x.npy", f"photos/{number:0200}")
        tracemalloc.start()
        batch(model, "--overwrite", "--workers", 2, "--batch-size", 8)
        peaks.append(tracemalloc.get_traced_memory()[1]), tracemalloc.stop()
    assert len(lines()) == 3200 and peaks[2] - peaks[1] < 3000 * 200


def test_a_predictor_travels_with_its_model_and_takes_columns():
    Path("own.tflite").write_bytes(COLOURS.read_bytes())
    first = tflrun.Predictor("own.tflite", labels=["red", "green", "blue"], batch_size=2)
    by_path = first({"path": ["green.png", "nowhere.png"]})
    os.remove("own.tflite")
    predictor = pickle.loads(pickle.dumps(first))
    by_bytes = predictor({"bytes": [Path("green.png").read_bytes()], "id": [7]})
    assert by_bytes["id"] == [7] and by_bytes["result"][0] == by_path["result"][0]
    assert [json.loads(result).keys() for result in by_path["result"]] == [{"task", "outputs"}, {"error"}]
    rows = np.broadcast_to(np.eye(3, dtype=int)[:, None, None] * 255 - 128, (3, 16, 16, 3))
    assert predictor({"data": rows})["scores"].argmax(axis=1).tolist() == [0, 1, 2]


def test_a_predictor_takes_numpy_s_types_and_refuses_what_is_no_table():
    predictor = tflrun.Predictor(BALLOONS, labels=np.array(list("abcd")), threshold=np.float32(0.5))
    assert json.loads(predictor({"path": ["green.png"]})["result"][0])["segments"][0]["label"] in "abcd"
    for columns, reason in (
        ({"path": "green.png"}, "a list"),
        ({"id": 3}, "a list"),
        ({"path": ["green.png"], "id": [1, 2]}, "length"),
    ):
        with pytest.raises(tflrun.InputError, match=reason):
            predictor(columns)


@pytest.mark.parametrize(
    ("cards", "wanted", "assigned", "expected"),
    [
        (["AMD 7900", "AMD 7900", "Intel UHD"], None, [0, 1], [0, 1]),
        (["AMD 7900", "AMD 6600", "AMD 7900"], "gpu", ["2", "1"], [2, 1]),
        (["AMD 7900", "AMD 6600", "AMD 7900"], "7900", [0, 1], [0, 2]),
        (["AMD 7900", "AMD 7900"], "gpu:1", [0, 1], [1, 1]),
        (["NVIDIA H100", "Intel UHD"], "auto", [1, "GPU-8f6d"], [0, 0]),  # this driver hides the other actors' cards
    ],
)
def test_each_ray_actor_takes_its_own_card(cards, wanted, assigned, expected, monkeypatch):
    found = [
        SimpleNamespace(kind="gpu", platform=name.split()[0], name=name, problem=None, position=position)
        for position, name in enumerate(cards)
    ]
    monkeypatch.setattr("tflrun.opencl.discovery._devices", lambda: found), monkeypatch.delenv("TFLRUN_DEVICE")
    assert [cluster.assigned_card(wanted, number).position for number in assigned] == expected


def test_ray_with_two_declared_gpus_outlives_a_worker_and_runs_the_example_in_the_docs_on_opencl(device):
    """Both on one cluster, which is slow to start; in a process of its own, with a home for what Ray writes there."""
    photos(40), Path("workers").mkdir(), Path("models").symlink_to(ROOT / "models")
    Path("photos/bad").write_text("no picture")
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/load.md").read_text(), re.DOTALL)
    Path("example.py").write_text(example)
    script = """
import contextlib, os, runpy, signal, time, tflrun
from tflrun.bulk import cluster
from tflrun.cli import main

HERE = os.getcwd()

class Mortal(tflrun.Predictor):
    def results(self, samples):
        import ray

        (card,) = ray.get_gpu_ids()
        open(f"{HERE}/workers/{card}", "w").close()
        while len(os.listdir(f"{HERE}/workers")) < 2:  # or one actor could do it all before the other is up
            time.sleep(0.1)
        results = list(super().results(samples))
        if int(card) == 1 and not os.path.exists(f"{HERE}/killed"):
            open(f"{HERE}/killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return results

def results(predictor, *rest, results=cluster.results):
    predictor.__class__ = Mortal
    return results(predictor, *rest)

@contextlib.contextmanager
def connected(*arguments, connected=cluster.connected):
    with connected(*arguments) as ray:
        yield ray
        with open("example.txt", "w") as file, contextlib.redirect_stdout(file):
            runpy.run_path("example.py")

cluster.results, cluster.connected = results, connected
main()
"""
    arguments = "batch", COLOURS, Path("photos").resolve(), "--output", OUTPUT
    options = "--ray", "local", "--workers", 2, "--device", device.name, "--json"
    command = python("-c", script, *arguments, *options, HOME=os.getcwd(), RAY_OVERRIDE_RESOURCES='{"GPU": 2}')
    command["env"].pop("CUDA_VISIBLE_DEVICES", None)
    command["env"]["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"  # so that one real card can serve as both
    done = subprocess.run(**command, capture_output=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["failed"] == 1 and Path("example.txt").read_text().count('"segments"') == 40
    assert Path("killed").exists() and sorted(os.listdir("workers")) == ["0", "1"]
    from_ray = sorted(lines(), key=lambda line: line["input"])
    run(*arguments, "--overwrite")
    assert from_ray == lines()


def test_a_ray_address_where_nothing_listens_is_refused():
    photos(1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = process("batch", COLOURS, "photos", "--output", OUTPUT, "--ray", address, HOME=os.getcwd())
    assert done.returncode == 2 and f"cannot reach Ray at {address}" in done.stderr
