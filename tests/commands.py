"""Running the command line in tests, and tiny models for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from tflrun.cli import main
from tools.builder import Builder, const, pack
from tools.metadata_writer import described

ROOT = Path(__file__).parent.parent
DEMO, COLOURS, BALLOONS = (ROOT / f"models/{name}.tflite" for name in ("demo", "colours", "balloons"))


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFLRUN_DEVICE", "numpy")
    Path("labels.txt").write_bytes("\ufeffred\r\ngreen \x1b[31m\r\nblue\r\n\r\n".encode())
    Image.new("RGB", (40, 30), (10, 240, 30)).save("green.png")


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_json(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


def python(*arguments, **environment):
    """What `subprocess` needs to start this Python with this tflrun."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **environment}
    return {"args": [sys.executable, *map(str, arguments)], "env": environment, "text": True}


def process(*arguments, **environment):
    return subprocess.run(**python("-m", "tflrun", *arguments, **environment), capture_output=True, check=False)


def echo(*specs, inputs=None, outputs=None, files=None):
    """Write a model whose outputs are its inputs. `inputs` and `outputs` are their metadata."""
    b = Builder()
    copies = [
        b.op("RESHAPE", [b.input(spec), const(spec.shape)], spec.like(shape=spec.shape, name=f"out{i}"))
        for i, spec in enumerate(specs)
    ]
    model = b.model(copies)
    content = described(model, inputs or [], outputs or [], files) if inputs or outputs or files else pack(model)
    Path("echo.tflite").write_bytes(content)
    return "echo.tflite"


def received(*arguments):
    """The outputs of a run, in order."""
    run(*arguments, "--output", "out.npz")
    return list(np.load("out.npz").values())
