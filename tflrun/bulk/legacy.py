"""Resuming the output of an earlier tflrun, whose lines have no checksum and whose answers may be read otherwise."""

import codecs
import math
import re
from collections.abc import Mapping
from typing import Any

_NUMBERED = re.compile(r"([0-9]{1,7})(?:\s*[:,;]\s*|[.)]\s+|\s+(?:[-=]\s+)?)(\S.*)")
_BESIDE_THE_ANSWER = ("input", "notes", "size", "checksum", "settings")


def labels(content: bytes) -> list[str]:
    """The names that it took from a label file. They are part of its `settings` digest, so this must never change."""
    text = content.decode("utf-16" if content[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig", "replace")
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip())]
    names = {int(match[1]): match[2] for line in lines if (match := _NUMBERED.fullmatch(line))}
    if not names or len(names) < sum(map(bool, lines)) or min(names) > 1 or max(names) > 2 * len(names):
        return lines
    if 2 * len({name.removesuffix("s") for name in names.values()}) <= len(names):
        return lines
    return [names.get(number, "") for number in range(max(names) + 1)]


def difference(line: Mapping[str, Any], result: Mapping[str, Any]) -> str | None:
    """The first key in which a stored line and a new result for its file differ, beyond the rounding of devices."""
    keys = (key for key in {**line, **result} if key not in _BESIDE_THE_ANSWER)
    return next(filter(None, (_difference(line.get(key), result.get(key), key) for key in keys)), None)


def _difference(old: Any, new: Any, key: str) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        return next(filter(None, (_difference(old[name], new.get(name), name) for name in old)), None)
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return next(filter(None, (_difference(x, y, key) for x, y in zip(old, new))), None)
    if isinstance(new, float) and not math.isfinite(new):
        new = None  # as JSON has it
    if isinstance(old, int | float) and isinstance(new, int | float):
        return None if math.isclose(old, new, rel_tol=1e-3, abs_tol=1e-4) else key
    return None if old == new else key
