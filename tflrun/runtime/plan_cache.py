"""Plans in the user's cache folder, under a hash of all that planning reads."""

import hashlib
import json
import platform
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache as memoized
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tflrun.compiler import serialization
from tflrun.compiler.executable import Executable
from tflrun.core import cache, files, limits
from tflrun.core.ir import Operator, type_name
from tflrun.ops import REGISTRY

if TYPE_CHECKING:
    from tflrun.compiler.plan import Plan

_LEAST_SECONDS = 0.01  # a plan that is made faster would only push others out of the cache
_PIECE_BYTES, _THREADS = 4 << 20, 4  # of the model's file, hashed side by side
_NAME_BYTES = 64


@dataclass(frozen=True)
class _Stored(Executable):
    replan: Callable[[], "Plan"]

    def with_steps(self) -> "Plan":
        return self.replan()


class _UsersCodeError(Exception):
    """A plan depends on Python functions of the user's, which no key can cover."""


class PlanCache:
    """For the model whose file is `content`."""

    def __init__(self, content: bytes | memoryview) -> None:
        self._content, self._file = content, np.frombuffer(content, np.uint8)

    def get(self, planner: Callable[[], "Plan"], key: str | None) -> Executable:
        """The planner's result, or what an earlier one has stored."""
        if key and (stored := self._read(f"plan-{key}")):
            return _Stored(*stored, replan=memoized(planner))  # type: ignore[misc]
        start = time.thread_time()
        plan = planner()
        if key and time.thread_time() - start >= _LEAST_SECONDS:
            with suppress(serialization.NotPlainError):
                self._write(f"plan-{key}", plan)
        return plan

    def recall(self, key: str | None) -> Any:
        """What `remember` was given, as JSON has it; or None."""
        entry = cache.read(f"facts-{key}") if key else None
        return json.loads(bytes(entry)) if entry else None

    def remember(self, key: str | None, facts: object) -> None:
        if key:
            cache.write(f"facts-{key}", [json.dumps(facts).encode()])

    def _read(self, name: str) -> list[Any] | None:
        if (entry := cache.read(name)) is None:
            return None
        constants = cache.read(f"constants-{entry[:_NAME_BYTES].tobytes().decode()}")
        return None if constants is None else serialization.decode(bytes(entry[_NAME_BYTES:]), constants, self._file)

    def _write(self, name: str, plan: Executable) -> None:
        """Computed constants, such as repacked weights, are an entry that the plans for other shapes can share."""
        text, constants = serialization.encode(plan, self._file)
        content = hashlib.sha256()
        for piece in constants:
            content.update(piece)
        if cache.write(f"constants-{content.hexdigest()}", constants):
            cache.write(name, [content.hexdigest().encode(), text])

    def key(self, *reads: object) -> str | None:
        """For a result that depends on these graphs and settings, the file and tflrun. None if it cannot be kept."""
        if not cache.is_enabled():
            return None
        numbers: dict[int, int] = {}

        def plain(item: Any) -> object:
            if (number := numbers.get(id(item))) is not None:
                return number
            if names := _field_names(item.__class__):
                if type(item) is Operator and item.name in REGISTRY and REGISTRY[item.name].from_user:
                    raise _UsersCodeError
                numbers[id(item)] = len(numbers)
                return [getattr(item, name) for name in names]
            if isinstance(item, np.dtype):
                return type_name(item)
            if isinstance(item, np.ndarray):
                return self._identity(item)
            if isinstance(item, np.generic | bytes):
                return repr(item)
            return dict(item) if isinstance(item, Mapping) else sorted(item)

        try:
            described = json.dumps(reads, default=plain, check_circular=False)
        except _UsersCodeError:
            return None
        host = sys.version, np.__version__, platform.machine(), platform.libc_ver()  # they compute tables
        bounds = [*map(limits.limit, sorted(limits.DEFAULTS.keys() - {"cache_bytes"}))]
        return cache.digest(cache.code_digest(), host, bounds, self._file_digest, described)

    def _identity(self, array: np.ndarray) -> object:
        form = type_name(array.dtype), array.shape, array.strides
        if np.may_share_memory(array, self._file):
            return *form, serialization.address(array) - self._start
        if 0 in array.strides:
            array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        raw = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return *form, hashlib.sha256(raw).hexdigest()

    @cached_property
    def _start(self) -> int:
        return serialization.address(self._file)

    @cached_property
    def _file_digest(self) -> list[bytes]:
        pieces = [self._file[start : start + _PIECE_BYTES].data for start in range(0, self._file.size, _PIECE_BYTES)]
        found: list[bytes] = []
        with ThreadPoolExecutor(_THREADS) as threads:
            for first in range(0, len(pieces), _THREADS):
                found += [x.digest() for x in threads.map(hashlib.sha256, pieces[first : first + _THREADS])]
                files.release_pages(self._content)
        return found


@memoized
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)] if is_dataclass(kind) else []
