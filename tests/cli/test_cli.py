import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from cases import CASES
from cases.base import Recipe
from commands import COLOURS, DEMO, ROOT, as_json, echo, in_scratch_folder, process, python, run  # noqa: F401
from support import allocated, oracle, tamper
from tflrun import __version__, load
from tflrun.kernels import select
from tflrun.opencl import tuning_cache
from tflrun.ops import REGISTRY
from tools import fetch_models, make_models
from tools.builder import Builder, Tensor

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def test_the_cat_on_opencl(device, public):
    model, inputs = public / "benchmark/mobilenet_v2_1.0_224_quant.tflite", public / "inputs"
    assert (
        "Egyptian cat"
        in run(model, inputs / "cat.bmp", "--labels", inputs / "imagenet_labels.txt", "--device", device.name).stdout
    )


def test_a_picture_is_classified_and_labels_stay_text():
    assert "green \\x1b[31m" in run(COLOURS, "green.png", "--labels", "labels.txt").stdout
    assert [top["index"] for top in as_json("--labels", "labels.txt", COLOURS, "green.png")["outputs"][0]["top"]] == [
        1,
        2,
        0,
    ]


def test_pictures_are_upright_and_sixteen_bits_are_scaled():
    stripes, exif = np.zeros((32, 32), np.uint16), Image.Exif()
    stripes[:16], exif[0x0112] = 0x8080, 3
    Image.fromarray(stripes).save("turned.png", exif=exif)
    run(DEMO, "turned.png", "--output", "out.npz")
    assert np.load("out.npz")["red"][0, [8, 56], 32, 0].tolist() == pytest.approx([0, 128 / 255])


def test_arrays_in_and_out():
    x = np.random.default_rng(0).random((1, 32, 32, 3))
    np.save("x.npy", np.asfortranarray(x[0]))
    run(DEMO, "x.npy", "--output", "out.npz")
    saved = np.load("out.npz")
    assert list(saved) == ["red", "green", "blue", "preview"]
    assert np.allclose(saved["preview"], oracle(DEMO.read_bytes(), [x.astype(np.float32)])[3], atol=1e-6)


def test_whole_numbers_are_printed_whole():
    np.save("x.npy", [123456789, -7])
    assert "int32[2] 123456789 -7\n" in run(echo(Tensor("int32", (2,))), "x.npy").stdout


def test_without_inputs_the_data_is_seeded_and_announced():
    first, second, other = run(DEMO), run(DEMO), run(DEMO, "--seed", 1)
    assert "random data" in first.stderr and first.stdout == second.stdout != other.stdout


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["nowhere.tflite"], "No such file"),
        (["labels.txt"], "not a .tflite model"),
        ([DEMO, "nowhere.png"], "No such file"),
        ([DEMO, "labels.txt"], "as a picture"),
        ([DEMO, "green.png", "green.png"], "2 files"),
        ([DEMO, "small.npy"], "float32[2, 2]"),
        ([DEMO, "damaged.npy"], "as a .npy array"),
        ([DEMO, "pickled.npy"], "allow_pickle"),
        ([DEMO, "--labels", "labels.txt"], "3 labels"),
        ([DEMO, "--output", "nowhere/out.npz"], "cannot write"),
        ([DEMO, "--kernels", "quick"], "quick"),
        ([DEMO, "--bogus"], "--bogus"),
        ([DEMO, "--threshold", "nan"], "threshold"),
        ([DEMO, "picture=green.png", "--output", "green.png"], "replace the input"),
        (["chek", DEMO], "No such command"),
        (["check", DEMO, "green.png", "--std", "0"], "std cannot be 0"),
        (["bench", DEMO, "--compare", "--signature", "any"], "only the main graph"),
        (["check", "unknown.tflite"], "Mystery"),
        (["inspect", "unknown.tflite"], "Mystery"),
    ],
)
def test_bad_input_exits_2_with_its_cause(arguments, reason):
    r = Recipe(0)
    Path("unknown.tflite").write_bytes(r.finish(r.op("Mystery", [r.x("float32", (2,))])))
    np.save("small.npy", np.zeros((2, 2), np.float32))
    Path("damaged.npy").write_bytes(Path("small.npy").read_bytes().replace(b"(2, 2)", b"(2, 2 "))
    np.save("pickled.npy", np.array([{}]))
    assert reason in run(*arguments, status=2).stderr


def test_without_a_driver_auto_says_so_and_gpu_exits_3(tmp_path):
    (tmp_path / "none").mkdir()
    nothing = {"OCL_ICD_VENDORS": str(tmp_path / "none"), "OCL_ICD_FILENAMES": ""}
    automatic, named = (process(COLOURS, "green.png", "--device", device, **nothing) for device in ("auto", "gpu"))
    assert automatic.returncode == 0 and "on numpy" in automatic.stdout
    assert sum("NumPy" in line and "driver" in line for line in automatic.stderr.splitlines()) == 1
    assert named.returncode == 3 and "driver" in named.stderr and "Traceback" not in named.stderr


def test_running_needs_no_litert_and_escapes_what_the_terminal_cannot_show(tmp_path):
    Path("ai_edge_litert.py").write_text("raise SystemExit('LiteRT was imported')")
    Path("labels.txt").write_text("rot\ngrün\nblau\n", encoding="utf-8")
    environment = {"PYTHONIOENCODING": "ascii", "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = process(COLOURS, "green.png", "--labels", "labels.txt", **environment)
    assert done.returncode == 0 and "gr\\xfcn" in done.stdout


def test_check_exits_1_on_a_difference(monkeypatch):
    assert "PASS" in run("check", DEMO).stdout
    tamper(monkeypatch, "RESIZE_BILINEAR", lambda result: result + 1)
    assert "RESIZE_BILINEAR (operator 0)" in run("check", DEMO, status=1).stdout
    assert as_json("check", DEMO, status=1)["first_difference"]["comparison"]["count"] == 64 * 64 * 3


def test_inspect_on_opencl(device):
    facts = as_json("inspect", DEMO, "--device", device.name)
    assert facts["host_operators"] == [] and 1 <= facts["launches"] <= len(facts["steps"])
    assert {op["name"] for op in facts["operators"]} >= {
        "SPLIT",
        "SPACE_TO_BATCH_ND",
        "BATCH_TO_SPACE_ND",
        "RESIZE_BILINEAR",
        "RESIZE_NEAREST_NEIGHBOR",
    }
    assert f"{facts['memory']['peak_live_bytes']:,} bytes" in run("inspect", DEMO, "--device", device.name).stdout
    assert "kernel __attribute__" in run("inspect", DEMO, "--device", device.name, "--source", 0).stdout
    assert "kernel __attribute__" in as_json("inspect", DEMO, "--device", device.name, "--source", 0)["source"]
    assert "SPLIT" in as_json("inspect", DEMO)["host_operators"]


@pytest.mark.parametrize("command", ["run", "check", "bench", "profile", "tune"])
@pytest.mark.parametrize(("side", "reason"), [(60_000, "elements"), (1_500, "TFLRUN_MAX_MEMORY_BYTES")])
def test_limits_come_before_random_inputs(command, side, reason, device, monkeypatch):
    monkeypatch.setattr(np.random, "default_rng", None)
    if side < 60_000:
        monkeypatch.setenv("TFLRUN_MAX_MEMORY_BYTES", "10000000")  # enough for the input alone
    b = Builder()
    Path("large.tflite").write_bytes(b.finish(b.op("NEG", [b.input(Tensor(shape=(side, side)))])))
    assert reason in run(command, "large.tflite", "--device", device.name, status=2).stderr


def test_control_characters_in_names_stay_text_on_opencl(device):
    name, b = "a\x1b[2J\rb\nc\x85", Builder()
    Path(f"{name}.tflite").write_bytes(b.finish(b.op("NEG", [b.input(Tensor(shape=(2,), name=name))])))
    assert "\x1b" not in (output := run("profile", f"{name}.tflite", "--device", device.name).output)
    assert r"a\x1b[2J\rb\nc\x85.tflite on" in output
    error = run(f"{name}.tflite", "green.png", status=2).stderr
    assert r"'a\x1b[2J\rb\nc\x85'" in error and error[:-1].isprintable()


def test_inspect_reports_shape_arithmetic_on_the_host_on_opencl(device):
    case = CASES["size-from-arithmetic-float32"]
    Path("model.tflite").write_bytes(case.content)
    np.save("a.npy", case.feed[0]), np.save("b.npy", case.feed[1])
    assert as_json("inspect", "model.tflite", "a.npy", "b.npy", "--device", device.name)["host_operators"] == ["MUL"]


def test_bench_on_opencl(device):
    figures = as_json("bench", COLOURS, "--runs", 3, "--compare", "--device", device.name)
    assert all(figures[key] > 0 for key in ("latency_us", "device_us", "launches", "compile_s", "litert_us"))
    assert {"xnnpack-1", "xnnpack-4", "xnnpack-16"} <= figures["litert"].keys()


def test_profile_and_inspect_cover_every_stage_on_opencl(device):
    case = CASES["IF-then-float32"]
    Path("if.tflite").write_bytes(case.content), np.savez("x.npz", *case.feed)
    arguments = "if.tflite", "x.npz", "--device", device.name
    kernels, steps = as_json("profile", *arguments)["kernels"], as_json("inspect", *arguments)["steps"]
    assert [(k["stage"], k["operators"]) for k in kernels] == [(step["stage"], step["operators"]) for step in steps]
    assert {k["stage"] for k in kernels} == {0, 1} and all(k["roofline_share"] > 0 for k in kernels)
    computing = [k["operators"] for k in kernels if k["operators"] != ["copy"]]  # a GPU also fetches the inputs
    assert "MUL #0" in computing[0] and "ADD #4" in computing[-1]
    started = sorted(kernels, key=lambda kernel: kernel["start_us"])
    events = json.loads(Path("if.trace.json").read_text())["traceEvents"]
    assert [(event["ph"], event["args"]) for event in events] == [("X", kernel) for kernel in started]
    assert "OpenCL device" in run("profile", COLOURS, status=3).stderr


def test_figures_of_a_loop_say_what_they_leave_out():
    case = CASES["WHILE-from-data-float32"]
    Path("loop.tflite").write_bytes(case.content), np.savez("x.npz", *case.feed)
    assert "count once" in run("bench", "loop.tflite", "x.npz", "--runs", 1).stderr


def test_tuned_choices_are_stored_and_used_on_opencl(device):
    content = CASES["CONV_2D-deep-int8"].content
    Path("model.tflite").write_bytes(content)
    assert as_json("tune", "model.tflite", "--rounds", 2, "--device", device.name)["file"] == str(
        tuning_cache.path(device)
    )
    tuning_cache.path(device).unlink(missing_ok=True)  # which kernel won depends on the machine

    def planned():
        return allocated(content, device)._session.first.executor.plan

    plan = planned()
    step, kernel = next((step, kernel) for step, kernel in enumerate(plan.kernels) if "Conv" in kernel.name)
    target = plan.target
    other = next(k.name for k in select.candidates(kernel.value, kernel.output, target, 4) if k.name != kernel.name)
    tuning_cache.store(device, {select.fingerprint(kernel.value, kernel.output, target): other})
    assert planned().kernels[step].name == other
    tuning_cache.path(device).write_text("{damaged")
    assert tuning_cache.stored(device) == {}


def test_devices_on_opencl(device):
    assert {device.name, "numpy"} <= {entry["name"] for entry in as_json("devices") if entry["usable"]}


def test_ops_come_from_the_registry():
    listed = {entry.pop("name"): entry for entry in as_json("ops")}
    assert listed.keys() == REGISTRY.keys() and not listed["TFLite_Detection_PostProcess"]["builtin"]
    assert listed["CONV_2D"] == {"builtin": True, "dtypes": list(REGISTRY["CONV_2D"].dtypes), "on_device": True}
    assert "RESIZE_BILINEAR" in run("ops").stdout


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["batch", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    done = process(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0 and (__version__ if "--version" in arguments else "Usage") in done.stdout
    assert "click" in imported and not imported & {"numpy", "PIL", "pyopencl", "rich", "tflite", "flatbuffers", "ray"}


def test_ctrl_c_ends_a_call_that_never_returns_to_python():
    script = """
import hashlib, tflrun.model
from tflrun.cli import main

def stuck(*arguments, **keywords):
    print("stuck", flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

tflrun.model.load = stuck
main()
"""
    with subprocess.Popen(**python("-c", script, DEMO), stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == "stuck\n"
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 130
        finally:
            child.kill()


@pytest.mark.parametrize("page", ["README.md", "docs/command-line.md"])
def test_the_commands_in_the_docs_run_on_opencl(page, device, monkeypatch):
    monkeypatch.setenv("TFLRUN_DEVICE", device.name)
    shutil.copytree(ROOT / "models", "models", ignore=shutil.ignore_patterns("public"))
    Path("photos").mkdir(), shutil.copy("models/balloons.jpg", "photos")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    commands = re.findall(r"^tflrun (.*)", "".join(blocks), re.MULTILINE)
    assert commands
    for command in commands:
        assert run(*shlex.split(command, comments=True)).stdout


def test_the_demo_models_are_those_that_the_tool_makes():
    for name, make in make_models.MODELS.items():
        stored, fresh = load(ROOT / "models" / name), load(make())
        assert (stored.inputs, stored.outputs, stored.files) == (fresh.inputs, fresh.outputs, fresh.files)


def test_fetching_checks_the_hash(tmp_path):
    def fetch(content):
        entry = {
            "name": "a/labels.txt",
            "source": "here",
            "path": "labels.txt",
            "licence": "none",
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        Path("list.json").write_text(
            json.dumps({"sources": {"here": {"url": tmp_path.as_uri() + "/"}}, "files": [entry]})
        )
        return CliRunner().invoke(fetch_models.main, ["--folder", "got", "--manifest", "list.json"])

    assert "wrong SHA-256" in fetch(b"other").output and not Path("got").exists()
    assert fetch(Path("labels.txt").read_bytes()).exit_code == 0
    assert Path("got/a/labels.txt").read_bytes() == Path("labels.txt").read_bytes()
