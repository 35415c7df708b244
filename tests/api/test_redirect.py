"""`tflrun exec` and `tflrun.install`. They change what imports give, so they run in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from commands import COLOURS, in_scratch_folder, python, run  # noqa: F401
from tflrun import Interpreter, check
from tools.builder import Builder, Tensor

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

LIBRARY = f"""
def origin():
    import tflite_runtime
    return tflite_runtime.__spec__.origin

def blue(make):
    import numpy as np

    interpreter = make(model_path={str(COLOURS)!r}, num_threads=2)
    interpreter.allocate_tensors()
    interpreter.tensor(interpreter.get_input_details()[0]["index"])()[0] = np.int8([-128, -128, 127])
    interpreter.invoke()
    best = interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).argmax()
    return f"{{make.__module__}} {{interpreter.device_name}} {{best}}"

def all_ways():
    import tflite_runtime.interpreter as tflite
    from ai_edge_litert.interpreter import Interpreter
    import tensorflow as tf
    from tensorflow.lite.python import interpreter

    assert tf.lite.experimental.load_delegate is tflite.load_delegate
    return {{blue(make) for make in (tflite.Interpreter, Interpreter, tf.lite.Interpreter, interpreter.Interpreter)}}
"""
OURS = "{'tflrun.interpreter numpy 2'}"


def write(**modules):
    for name, text in modules.items():
        path = Path(name.replace("_in_", "/") + ".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def lines(command, status=0):
    done = subprocess.run(**command, capture_output=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout.splitlines()


def test_exec_redirects_a_library_and_its_workers_and_passes_arguments_and_status_through():
    program = """
import multiprocessing, sys, library, sitecustomize
if __name__ == "__main__":
    print(sys.argv[1:], sitecustomize.OWN, library.all_ways(), sep="\\n")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(library.origin))
    sys.exit(7)
"""
    write(app_in_library=LIBRARY, app_in_main=program, site_in_sitecustomize="OWN = 'ran'")
    arguments = ["--device", "gpu", "-m", "--", "--help"]
    path = os.pathsep.join(["site", *sys.path])
    command = python("-m", "tflrun", "exec", "app/main.py", *arguments, PYTHONPATH=path)
    assert lines(command, status=7) == [str(arguments), "ran", OURS, "tflrun"]


def test_exec_runs_a_module():
    write(package_in___main__="import sys, tflite_runtime\nprint(sys.argv[1:], tflite_runtime.__spec__.origin)\n1 / 0")
    assert lines(python("-m", "tflrun", "exec", "-m", "package", "-x"), status=1) == ["['-x'] tflrun"]


def test_exec_tells_scripts_from_commands_and_refuses_bad_options_before_it_starts(monkeypatch):
    started = []
    monkeypatch.setattr(os, "execve", lambda _, *call: started.append(call))
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    Path("bin").mkdir()
    for name in "bin/tool", "start.sh", "main.py":
        Path(name).touch(0o755)
    Path("plain").touch()
    for name in "tool", "start.sh", "main.py", "plain":
        run("exec", "--device", "numpy", "--kernels", "simple", name, "-x")
    programs = [[str(Path(name).absolute())] for name in ("bin/tool", "start.sh")]
    programs += [[sys.executable, "--", name] for name in ("main.py", "plain")]
    assert [command for command, _ in started] == [[*program, "-x"] for program in programs]
    assert started[0][1]["TFLRUN_KERNELS"] == "simple"
    assert "no file or command absent.py" in run("exec", "absent.py", status=2).stderr
    assert "takes a Python program" in run("exec", COLOURS, status=2).stderr
    assert "'quick'" in run("exec", "--kernels", "quick", "main.py", status=2).stderr
    assert len(started) == 4


def test_without_litert_all_is_supplied_but_a_probe_for_tensorflow_fails_and_so_does_check():
    program = f"""
import importlib.metadata, pytest, tflrun
tflrun.install()
import probe, library
print(probe.found, library.all_ways(), importlib.metadata.version("ai-edge-litert"), sep="\\n")
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
assert CompiledModel is tflrun.compiled_model.CompiledModel
import tensorflow as tf
pytest.raises(AttributeError, lambda: tf.keras).match("tflrun stands in for tensorflow")
pytest.raises(tflrun.InputError, tflrun.check, {str(COLOURS)!r}).match("this needs LiteRT")
"""
    probe = "try:\n    import tflite_runtime, tensorflow\n    found = True\nexcept ImportError:\n    found = False"
    write(library=LIBRARY, main=program, probe=probe)
    packages = next(Path(entry) for entry in sys.path if Path(entry, "ai_edge_litert").is_dir())
    Path("packages").mkdir()
    for path in packages.iterdir():
        if not path.name.startswith(("ai_edge_litert", "tensorflow", "tflite_runtime")):
            Path("packages", path.name).symlink_to(path)
    path = os.pathsep.join("packages" if Path(entry) == packages else entry for entry in sys.path)
    assert lines(python("-S", "main.py", PYTHONPATH=path)) == ["False", OURS, "2.4.1+tflrun"]


def test_install_reaches_earlier_imports_and_keeps_the_rest_of_an_installed_package():
    pytest.importorskip("ai_edge_litert")
    write(
        library=LIBRARY,
        tflite_runtime_in___init__="",
        tflite_runtime_in_interpreter="raise ImportError('built for NumPy 1')",
        tensorflow_in___init__="from tensorflow import lite\nkeras = 'real'",
        tensorflow_in_lite_in___init__="from .python.interpreter import Interpreter\nfrom . import experimental",
        tensorflow_in_lite_in_experimental="from .python.interpreter import load_delegate",
        tensorflow_in_lite_in_python_in_interpreter="class Interpreter: ...\ndef load_delegate(): ...",
        main="""
import tensorflow, library, tflrun
from ai_edge_litert.interpreter import Interpreter
print(Interpreter.__module__)
tflrun.install()
tflrun.install()
from ai_edge_litert import schema_py_generated
print(library.all_ways() | {library.blue(Interpreter)}, tensorflow.keras, sep="\\n")
""",
    )
    assert lines(python("main.py")) == ["ai_edge_litert.interpreter", OURS, "real"]


def test_check_asks_the_real_litert_even_if_every_python_installs_tflrun_at_start_up(monkeypatch):
    pytest.importorskip("ai_edge_litert")
    spy = "import sys\nsys.addaudithook(lambda event, a: event == 'import' and '_pywrap' in a[0] and open('real', 'w'))"
    write(site_in_sitecustomize=f"{spy}\nimport tflrun\ntflrun.install()\nopen('installed', 'w')")
    monkeypatch.syspath_prepend(Path("site").absolute())
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    assert check(COLOURS)
    assert Path("installed").exists() and Path("real").exists()


def test_the_environment_makes_intermediates_readable_for_a_library_that_does_not_ask(monkeypatch):
    b = Builder()
    hidden = b.op("NEG", [b.input(Tensor("float32", (2,)))])
    content = b.finish(b.op("ABS", [hidden]))

    def read():
        interpreter = Interpreter(model_content=content)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, np.float32([1, -2]))
        interpreter.invoke()
        return interpreter.get_tensor(hidden).tolist()

    with pytest.raises(ValueError, match="TFLRUN_PRESERVE_ALL_TENSORS=1"):
        read()
    monkeypatch.setenv("TFLRUN_PRESERVE_ALL_TENSORS", "1")
    assert read() == [-1, 2]


def test_a_signature_runner_has_litert_s_subgraph_index(public):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    path = str(public / "coverage/multi_signature_model.tflite")
    ours, theirs = (
        {key: interpreter.get_signature_runner(key)._subgraph_index for key in interpreter.get_signature_list()}
        for interpreter in (Interpreter(path), litert.Interpreter(path))
    )
    assert ours == theirs and max(ours.values()) > 0
