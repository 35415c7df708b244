"""Chat templates. A template is untrusted, so it runs in Jinja's sandbox, in a process with bounded time and memory."""

import faulthandler
import json
import os
import re
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from typing import Any, NoReturn

from tflrun.errors import InputError, ModelError

_SECONDS, _MEMORY_BYTES, _MOST_CHARACTERS = 5, 1 << 30, 1 << 24
_TRAINING_TAGS = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # they mark the assistant's text for training


class Template:
    """Its process starts at once, so that it is ready when the tokeniser is, and serves all uses."""

    def __init__(self, source: str) -> None:
        self._source = _TRAINING_TAGS.sub("", source)
        self._process: Any = self._start()

    def render(self, **variables: Any) -> str:
        request = json.dumps([self._source, _SECONDS, variables])
        if self._owner != os.getpid():  # after a fork, the process is the parent's
            self._process = None
        process, self._process = self._process or self._start(), None  # an interrupted one is out of step for good
        try:
            print(request, file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            self.close()
            raise ModelError(f"the chat template ran for over {_SECONDS} seconds, or crashed") from None
        self._process = process
        if "refusal" in reply:
            raise InputError(f"the chat template refuses these messages: {reply['refusal']}")
        if "error" in reply:
            raise ModelError(f"the chat template failed: {reply['error']}")
        return reply["text"]

    def _start(self) -> Any:
        self.close()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            text=True,
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        self._owner, self._end = os.getpid(), weakref.finalize(self, _end, process, os.getpid())
        return process

    def close(self) -> None:
        self._process = None
        if hasattr(self, "_end"):
            self._end()


def _end(process: Any, owner: int) -> None:
    if owner == os.getpid():
        with suppress(OSError), process:
            process.kill()


class _Refusal(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _serve() -> None:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: time.strftime(form)}
    template = None
    for line in sys.stdin:
        source, seconds, variables = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # unlike a signal's handler, it needs no GIL
        try:
            template = template or sandbox.from_string(source)
            text = template.render(variables)
            reply = {"text": text} if len(text) <= _MOST_CHARACTERS else {"error": "its text is too long"}
        except _Refusal as refusal:
            reply = {"refusal": str(refusal)[:500]}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:500]}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
