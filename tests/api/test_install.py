"""What a user installs runs by itself: outside the checkout, with its kernel sources, and without LiteRT."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from commands import BALLOONS, COLOURS, ROOT
from support import exhaustive
from tflrun import __version__

PROJECT = (ROOT / "pyproject.toml").read_text()


def call(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source.parent, source, cwd=source.parent)
    (built,) = source.parent.glob("*.whl")
    names = set(zipfile.ZipFile(built).namelist())
    shipped = (path for path in (source / "tflrun").rglob("*") if path.is_file())
    assert {path.relative_to(source).as_posix() for path in shipped} <= names
    assert "tflrun/py.typed" in names and any(name.endswith("/LICENSE") for name in names)
    return built


def git_url(source):
    settings = "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"
    for arguments in ["init"], ["add", "."], ["commit", "--message", "Copy"]:
        call("git", *settings, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


OLDEST = [f"{name}=={version}" for name, version in re.findall(r'"(pyopencl|click|rich)>=([0-9.]+)', PROJECT)]


@pytest.mark.parametrize(
    ("packed", "versions"),
    [pytest.param(wheel, OLDEST, id="wheel and old versions"), exhaustive(git_url, [], id="git")],
)
def test_a_fresh_environment_runs_a_model_on_opencl(packed, versions, device, tmp_path):
    source, programs = tmp_path / "source", tmp_path / "environment/bin"
    shutil.copytree(ROOT / "tflrun", source / "tflrun", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, source)
    venv.create(programs.parent, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", programs / "python"
    call(*pip, "install", "--no-compile", packed(source), *versions, cwd=tmp_path)
    shutil.rmtree(source)

    assert "litert" not in call(*pip, "list", cwd=tmp_path).lower()
    assert __version__ in call(programs / "python", "-m", "tflrun", "--version", cwd=tmp_path)
    arguments = COLOURS, ROOT / "models/balloons.jpg", "--device", device.name, "--json"
    result = json.loads(call(programs / "tflrun", *arguments, cwd=tmp_path))
    assert result["device"] == device.name and result["outputs"][0]["top"][0]["index"] == 2
    assert "balloon" in call(programs / "tflrun", BALLOONS, *arguments[1:], cwd=tmp_path)
