"""Class names, from a text file with one on each line."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from tflrun.errors import InputError
from tflrun.files import reading
from tflrun.limits import enforce

_NUMBERED = re.compile(r"([0-9]{1,7})(?:\s*[:,;]\s*|[.)]\s+|\s+(?:[-=]\s+)?)(\S.*)")
_PLACEHOLDERS = ("", "???", "background", "bg", "unlabeled", "unlabelled")
_LINE_BYTES = 64  # about what a string in a list costs


def read(path: Path) -> list[str]:
    with reading(f"the labels in {path}"):
        enforce("archive_bytes", path.stat().st_size, f"{path} has {{}} bytes")
        labels = parse(path.read_bytes(), str(path))
    if not labels:
        raise InputError(f"{path} holds no labels")
    return labels


def parse(content: bytes, what: str) -> list[str]:
    """The name of each class by its number, and "" for a number that has none."""
    enforce("archive_bytes", _LINE_BYTES * max(map(content.count, b"\r\n")), f"the labels in {what} need {{}} bytes")
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig")
    except UnicodeError:
        raise InputError(f"cannot read the labels in {what}: it is not UTF-8 text") from None
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip())] if text.strip() else []
    return _numbered(list(filter(None, lines))) or lines


def _numbered(lines: Sequence[str]) -> list[str] | None:
    """None unless the numbers are those of classes. In "1 euro", "2 euro", "5 euro" they belong to the names."""
    names = {int(match[1]): match[2] for line in lines if (match := _NUMBERED.fullmatch(line))}
    if not names or len(names) < len(lines) or min(names) > 1 or max(names) > 2 * len(names):
        return None
    if 2 * len({name.removesuffix("s") for name in names.values()}) <= len(names):
        return None
    return [names.get(number, "") for number in range(max(names) + 1)]


def is_placeholder(label: str) -> bool:
    """Whether it stands for no object."""
    return label.strip("_").lower() in _PLACEHOLDERS


def fitting(labels: Sequence[str], count: int) -> Sequence[str] | None:
    """The labels for `count` classes, if need be without what a blank line sets apart; None if they do not fit."""
    if len(labels) == count:
        return labels
    if len(labels) > count and not labels[count] and all(labels[:count]):  # a remark follows them
        return labels[:count]
    names = list(filter(None, labels))  # they are spaced out, or numbered from 1
    return names if len(names) == count else None
