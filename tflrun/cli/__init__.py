"""The `tflrun` command. A subcommand imports what it needs only when it runs, so that help is quick."""

import gc
import io
import sys
from typing import Any

import click

from tflrun.cli import bench, check, devices, inspect, profile, run, tune
from tflrun.cli.common import printable
from tflrun.errors import DeviceError, Error
from tflrun.version import __version__


class _Group(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, "-h", "--help", "--version"):
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the terminal's encoding
        gc.set_threshold(100_000)  # importing and planning make many objects and little garbage
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Error, MemoryError, OSError) as error:
            lines = (str(error) or "out of memory").splitlines()
            click.echo("tflrun: " + "\n".join(map(printable, lines)), err=True)
            sys.exit(3 if isinstance(error, DeviceError | MemoryError) else 2)
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(
    cls=_Group,
    commands=[module.command for module in (run, check, inspect, bench, profile, tune, devices)],
    context_settings={"help_option_names": ["-h", "--help"]},
    subcommand_metavar="MODEL [INPUT]... | COMMAND [ARGS]...",
)
@click.version_option(__version__, prog_name="tflrun")
def main() -> None:
    """Run a .tflite model on an OpenCL device. `tflrun MODEL` is short for `tflrun run MODEL`.

    Exit status: 0 done; 1 check found a difference; 2 bad model, input or option; 3 device failure.
    """
