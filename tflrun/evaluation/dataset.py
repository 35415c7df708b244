"""A folder of samples with a subfolder for each class, and the model's classes that each subfolder stands for."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from tflrun.bulk.folder import names
from tflrun.errors import InputError
from tflrun.metadata.labels import is_placeholder

Classes = dict[str, list[int]]  # for each subfolder its class, or several if they have the same label

_PREFIX = re.compile(r"\An?[0-9]+ ")  # a number, or ImageNet's synset
_SPLIT = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?|dev", re.IGNORECASE)
_BYSTANDERS = re.compile(r"(\A|/)(__MACOSX/|thumbs\.db\Z|desktop\.ini\Z)", re.IGNORECASE)


def subfolder(name: str) -> str:
    return name.partition("/")[0]


class Dataset:
    """`names` are the samples' paths within the folder. If it has subfolders, the files beside them are `loose`."""

    def __init__(self, folder: Path, skipped: Path) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder" if folder.exists() else f"there is no folder {folder}")
        found = sorted(name for name in names(folder, skipped) if not _BYSTANDERS.search(name))
        if not found:
            raise InputError(f"there are no files in {folder}")
        self.folder, self.names = folder, [name for name in found if "/" in name] or found
        self.loose = len(found) - len(self.names)
        self.of_arrays = all(name.endswith((".npy", ".npz")) for name in self.names)  # which no scaling applies to
        self.subfolders = sorted({subfolder(name) for name in self.names if "/" in name})

    def spread(self, count: int, names: Sequence[str] | None = None) -> list[str]:
        """Up to `count` names at even steps, so that every part of the folder has its share."""
        names = self.names if names is None else names
        count = min(count, len(names))
        return [names[i * len(names) // count] for i in range(count)]

    def classes(self, count: int, labels: Sequence[str] | None, note: Callable[[str], None]) -> Classes:
        """By label, else by number, else in alphabetical order as Keras and torchvision number them."""
        folders, by_label = self.subfolders, _by_label(self.subfolders, labels or ())
        if len(by_label) == len(folders):
            return by_label
        numbered = all(name.isascii() and name.isdecimal() for name in folders)
        if numbered and max(map(int, folders)) < count:
            note("The subfolders' names are taken as the numbers of their classes.")
            return {name: [int(name)] for name in folders}
        if all(map(_SPLIT.fullmatch, folders)):
            raise InputError(f"the classes lie a level deeper: give a folder such as {self.folder / folders[0]}")
        if by_label:
            raise InputError(self._unknown([name for name in folders if name not in by_label], labels or ()))
        first = count - len(folders)
        if first == 0 or (first == 1 and (is_placeholder(labels[0]) if labels else count == 1001)):
            order = sorted(folders, key=int) if numbered else folders
            cause = "No label is a subfolder's name" if labels else "The model has no labels"
            note(
                f"{cause}, so its classes are taken in {'numerical' if numbered else 'alphabetical'} order, "
                f"from {order[0]!r} as {first} to {order[-1]!r} as {count - 1}; --labels gives another order."
            )
            return {name: [index] for index, name in enumerate(order, first)}
        if labels:
            raise InputError(self._unknown(folders, labels))
        raise InputError(
            f"the model has {count} classes and no labels, but {self.folder} has {len(folders)} subfolders: "
            "give --labels, or name each subfolder by the number of its class"
        )

    def _unknown(self, folders: Sequence[str], labels: Sequence[str]) -> str:
        others = f" (nor {len(folders) - 1} more subfolders)" * (len(folders) > 1)
        synonyms = {word.strip() for label in labels for word in label.split(",")}
        near = difflib.get_close_matches(folders[0], sorted(synonyms), cutoff=0.7)
        hint = f"the nearest are {near}" if near else f"they start with {list(labels[:4])}"
        return (
            f"no label matches the subfolder {folders[0]!r}{others}; {hint}. "
            f"Rename it, move it out of {self.folder}, or give other --labels"
        )


def _plain(text: str) -> str:
    """Without case or punctuation, which a file system or a download script may have changed."""
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))


def _by_label(folders: Sequence[str], labels: Sequence[str]) -> Classes:
    """The closest spelling wins: the label itself, its plain form, that without a number in front, then a synonym."""
    tables: list[defaultdict[str, list[int]]] = [defaultdict(list) for _ in range(4)]
    for index, label in enumerate(labels):
        plain, words = _plain(label), map(_plain, label.split(","))
        synonyms = {x for word in words for x in (_PREFIX.sub("", word), *map(str.strip, _PREFIX.findall(word)))}
        for table, keys in zip(tables, ([label], [plain], [_PREFIX.sub("", plain)], synonyms)):
            for key in filter(None, keys):
                table[key].append(index)
    found = {}
    for name in folders:
        bare = _PREFIX.sub("", _plain(name))
        matches = (table[key] for table, key in zip(tables, (name, _plain(name), bare, bare)) if key in table)
        if indices := next(matches, None):
            found[name] = indices
    return found
