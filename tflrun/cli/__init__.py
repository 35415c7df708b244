"""The `tflrun` command. A subcommand imports what it needs only when it runs, so that help is quick."""

import atexit
import gc
import io
import os
import signal
import socket
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

import click

from tflrun.cli import batch, bench, check, devices, evaluate, execute, generate, inspect, ops, profile, run, tune
from tflrun.cli.common import printable, survived_interrupts
from tflrun.errors import DeviceError, Error
from tflrun.version import __version__

_GRACE_SECONDS = 1.5


def _watch_for_interrupt() -> None:
    """Python acts on Ctrl-C only between calls, and one call to a driver's compiler can take a minute."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())

    def watch() -> None:
        while True:
            if signal.SIGINT in receiver.recv(64) and not survived_interrupts.acquire(timeout=_GRACE_SECONDS):
                os._exit(130)

    threading.Thread(target=watch, daemon=True).start()


def _leave(statuses: list[object]) -> None:
    if statuses != [0]:
        return
    with suppress(OSError, AttributeError):  # Python's own exit reports a stream that is full, and skips a missing one
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


class _Group(click.Group):
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not args and not keywords:  # the program itself, which owns its process
            _watch_for_interrupt()
            warnings.filterwarnings("ignore", module="PIL")
            return self._as_program()
        return super().__call__(*args, **keywords)

    def _as_program(self) -> Any:
        """After a success, skip the teardown of Python's modules and of the driver, which follows the exit handlers."""
        statuses: list[object] = []
        atexit.register(_leave, statuses)
        try:
            return super().__call__()
        except SystemExit as stop:
            statuses.append(stop.code)
            raise

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = *self.commands, "-h", "--help", "--version"
        if args and args[0] not in known and (os.path.exists(args[0]) or not args[0].isalpha()):
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the terminal's encoding
        gc.set_threshold(400_000)  # importing and planning make many objects and little garbage
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Error, MemoryError, OSError) as error:
            text = str(error) or "out of memory"
            lines = text.split("\n") if isinstance(error, DeviceError) else [text]  # a build log keeps its lines
            click.echo("tflrun: " + "\n".join(map(printable, lines)), err=True)
            sys.exit(3 if isinstance(error, DeviceError | MemoryError) else 2)
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(
    cls=_Group,
    commands=[
        *(module.command for module in (run, batch, evaluate, execute)),
        *(module.command for module in (check, inspect, bench, profile, tune, devices, ops)),
        generate.generate,
        generate.chat,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
    subcommand_metavar="MODEL [INPUT]... | COMMAND [ARGS]...",
)
@click.version_option(__version__, prog_name="tflrun")
def main() -> None:
    """Run a .tflite model on an OpenCL device. `tflrun MODEL` is short for `tflrun run MODEL`.

    Exit status: 0 done; 1 check found a difference; 2 bad model, input or option; 3 device failure.
    """
