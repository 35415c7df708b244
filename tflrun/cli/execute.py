"""`tflrun exec`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import click

from tflrun import redirect
from tflrun.cli.common import device_option, kernels_option
from tflrun.errors import InputError


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("-m", "as_module", is_flag=True, help="SCRIPT is the name of a module, as in `python -m`.")
@device_option
@kernels_option
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(as_module: bool, script: str, arguments: tuple[str, ...], device: str | None, kernels: str | None) -> None:
    """Run a Python program with tflrun in place of LiteRT.

    Its imports of tflite_runtime, ai_edge_litert and tf.lite give tflrun's interpreter. SCRIPT is a file, or a command
    such as `yolo`. All after it goes to the program, and the exit status is the program's.
    """
    start = [sys.executable, "-m", script] if as_module else _start(script)
    if device or kernels:  # refused here, because a library may catch the error and take another runtime
        from tflrun.compiler.options import Options
        from tflrun.runtime.backend import choose_device

        Options.parse(kernels), choose_device(device or "numpy")
    folders = str(Path(redirect.__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    environment |= {key: value for key, value in (("TFLRUN_DEVICE", device), ("TFLRUN_KERNELS", kernels)) if value}
    if sys.platform == "win32":  # where exec returns to the shell at once
        sys.exit(subprocess.call([*start, *arguments], env=environment))
    os.execve(start[0], [*start, *arguments], environment)


def _start(script: str) -> list[str]:
    """A .py file runs in tflrun's own Python, and any other program as the shell would run it."""
    program = shutil.which(os.path.abspath(script) if os.path.isfile(script) else script)
    if program and not (script.endswith(".py") and os.path.isfile(script)):
        return [program]
    if not os.path.exists(script):
        raise InputError(f"there is no file or command {script}; for a module, give -m")
    if script.endswith(".tflite"):
        raise InputError(f"exec takes a Python program; to run a model, leave it out: tflrun {script}")
    return [sys.executable, "--", script]
