"""Class names from a label file: a name on each line, a CSV table, JSON, YAML, a Python literal or a label map."""

import ast
import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tflrun.core.files import reading
from tflrun.core.limits import enforce
from tflrun.errors import InputError

_NUMBERED = re.compile(r"([0-9]{1,7})(?:\s*[:,;]\s*|[.)]\s+|\s+(?:[-=]\s+)?)(\S.*)")
_INDEX = re.compile(r"([0-9]{1,7})(?:\.0+)?")
_PYTHON_STRING = re.compile(r"""(["']).+\1,?""")
_COMMENT = re.compile(r"^(?:# |// |```).*\n?", re.MULTILINE)
_QUOTED = re.compile(r'"((?:[^"]|"")+)",?')
_LITERAL = re.compile(r"""[\[{][\s\[{]*(?:["']|[0-9]+\s*[:,]\s*u?["'])|\[[0-9\s,]+\]\Z""")  # not "[PAD]" or "{noise}"
_LABEL_MAP_ITEM = re.compile(r"^[ \t]*item\s*:?\s*\{", re.MULTILINE)
_LABEL_MAP_FIELD = re.compile(r"""(\w+)\s*:\s*(?:(["'])(.*?)(?<!\\)\2|([0-9]+))""")
_DELIMITERS = ",;\t|:="
# Keys and headings, the most telling first, in lower case and with letters and digits only.
_LIST_KEYS = ("names", "id2label", "classnames", "labels", "classes", "categories", "label2id")
_SINGULAR = ("displayname", "classname", "labelname", "categoryname", "name", "label", "class", "category")
_NAME_HEADINGS = (*_SINGULAR, *_LIST_KEYS)
_YAML_LIST = re.compile(rf"""^["']?(?:{"|".join(_LIST_KEYS)}|class_names)["']? *:\s*[-\[{{#\n]""", re.MULTILINE)
_INDEX_HEADINGS = ("index", "idx", "classindex", "classid", "labelid", "categoryid", "id", "number", "no", "nr", "")
_PLACEHOLDERS = ("", "???", "background", "bg", "unlabeled", "unlabelled")
_LINE_BYTES = 64  # about what a string in a list costs


def read(path: str | Path) -> list[str]:
    path = Path(path)
    with reading(f"the labels in {path}"):
        enforce("archive_bytes", path.stat().st_size, f"{path} has {{}} bytes")
        labels = parse(path.read_bytes(), str(path))
    if not labels:
        raise InputError(f"{path} holds no labels")
    return labels


def parse(content: bytes, what: str) -> list[str]:
    """The name of each class by its index, and "" for an index that has none."""
    enforce("archive_bytes", _LINE_BYTES * max(map(content.count, b"\r\n,")), f"the labels in {what} need {{}} bytes")
    with reading(f"the labels in {what}"):
        try:
            text = content.decode("utf-16" if content[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig")
        except UnicodeError:
            raise ValueError("it is not UTF-8 text") from None
        text = re.sub(r"\r\n?", "\n", text).rstrip()
        if (document := _document(bare := _COMMENT.sub("", text))) is not None:
            return _from_document(document)
        return next(filter(None, (_from_table(bare, delimiter) for delimiter in _DELIMITERS)), None) or _from_lines(
            text
        )


def is_placeholder(label: str) -> bool:
    """Whether it stands for no object."""
    return label.strip("_").lower() in _PLACEHOLDERS


def fitting(labels: Sequence[str], count: int) -> Sequence[str] | None:
    """The labels for `count` classes, or None. The count settles what a file alone leaves open."""
    if len(labels) == count:
        return labels
    if len(labels) > count and not labels[count] and all(labels[:count]):  # a remark follows them
        return labels[:count]
    names = list(filter(None, labels))  # they are spaced out, or numbered from 1
    if len(names) == count + 1 and _key(names[0]) in _NAME_HEADINGS:  # a table of one column
        return names[1:]
    if len(names) == 1 < count:  # a table of one row
        rows = (row for delimiter in _DELIMITERS for row in _rows(names[0], delimiter))
        return next((row for row in rows if len(row) == count and all(row)), None)
    return names if len(names) == count else None


def _document(text: str) -> Any:
    """The lists and dictionaries of a structured file, or None for plain lines and tables."""
    if _LITERAL.match(literal := re.sub(r"\A\s*(?:\w+ *= *)?", "", text)):
        try:
            return json.loads(literal)
        except ValueError as error:
            with suppress(ValueError, SyntaxError):
                return ast.literal_eval(literal)  # as ImageNet's dictionary is passed around
            raise ValueError(f"it is neither JSON nor a Python literal: {error}") from None
    if len(items := _LABEL_MAP_ITEM.split(text)[1:]):  # of the TensorFlow Object Detection API
        fields = (reversed(_LABEL_MAP_FIELD.findall(item)) for item in items)  # an item's own precede its keypoints'
        return [{key: name or number for key, _, name, number in own} for own in fields]
    lines = [line for line in map(str.strip, text.split("\n")) if line not in ("", "---")]
    if _YAML_LIST.search(text) or (lines and all(line.startswith("- ") for line in lines)):
        import yaml

        try:
            return yaml.load(text, yaml.BaseLoader)  # every scalar stays text: "no" and "on" are classes
        except yaml.YAMLError as error:
            raise ValueError(f"it is damaged YAML: {' '.join(str(error).split())}") from None
    return None


def _from_document(document: Any) -> list[str]:
    if isinstance(document, Mapping):
        lists = {_key(key): value for key, value in document.items() if isinstance(value, Mapping | list | tuple)}
        document = next((lists[key] for key in _LIST_KEYS if key in lists), document)
    if isinstance(document, Mapping):
        if all(map(_index, document)):
            return _by_index((index, _name(name)) for index, name in document.items())
        if all(map(_index, document.values())):
            return _by_index((index, _name(name)) for name, index in document.items())
        raise ValueError("it maps neither indices to names nor names to indices, and has no list under 'names'")
    if document and all(isinstance(record, Mapping) for record in document):
        header = list(document[0])
        cells = [
            [_name(x) if isinstance(x := record.get(key), str | int) else "" for key in header] for record in document
        ]
        return _from_columns(header, cells)
    return [_name(name) for name in document]


def _name(value: Any) -> str:
    if isinstance(value, list | tuple) and value:  # Keras pairs each name with its WordNet ID
        value = value[-1]
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"it has a {type(value).__name__} in place of a class's name")
    return "" if value is None else str(value).strip()


def _from_table(text: str, delimiter: str) -> list[str] | None:
    """None unless it has a header, or else just a column of names and one of indices."""
    rows = _rows(text, delimiter) if delimiter in text else []
    for position, header in enumerate(rows[:10]):  # titles may come first
        if any(map(_index, header)):
            break
        body, named = rows[position + 1 :], {*map(_key, header)} & {*_NAME_HEADINGS}
        named = named if all(row[0] != header[0] or row == header or not row[0] for row in body) else set()
        if named and len(header) > 1 and 2 * sum(len(row) >= len(header) for row in body) > len(body):
            return _from_columns(header, body, delimiter)
    columns = [column for column in zip(*rows) if any(column)] if len({*map(len, rows)}) == 1 else []
    for first in 0, 1:  # a header of other words has no index
        for indices, names in (columns, columns[::-1]) if len(columns) == 2 else ():
            if all(map(_index, indices[first:])) and not (first and _index(indices[0])):
                numeric = indices is columns[1] and all(map(_index, names[first:]))
                if not numeric and (found := _if_classes(list(zip(indices, names))[first:])):
                    return found
    if len(columns) > 2 and any(not _index(c[0]) and _if_classes([(x, x) for x in c[1:]]) for c in columns):
        raise ValueError(f"none of its columns {rows[0]} is known to hold the names: call that one 'name'")
    return None


def _from_columns(header: Sequence[str], rows: Sequence[list[str]], delimiter: str = "") -> list[str]:
    keys = list(map(_key, header))
    rows = [row + [""] * (len(keys) - len(row)) for row in rows]
    numeric = [i for i in range(len(keys)) if 2 * sum(bool(_index(row[i])) for row in rows) > len(rows)]
    named = [keys.index(key) for key in _NAME_HEADINGS if key in keys and any(row[keys.index(key)] for row in rows)]
    if len(keys) == 2 and len(numeric) == 1 and named == numeric:  # "label" heads the indices
        named = [1 - numeric[0]]
    if not named:
        raise ValueError(f"none of its columns {header} holds names under a heading such as 'name'")
    column = min(named, key=numeric.__contains__)
    if (wide := next((row for row in rows if any(row[len(keys) :])), None)) and column < len(keys) - 1:
        raise ValueError(f"the row {wide} has more cells than the header; quote a name that holds {delimiter!r}")
    last, joint = column == len(keys) - 1, delimiter + " " * (delimiter in ",;:")
    names = [joint.join(filter(None, row[column:])) if last else row[column] for row in rows]
    candidates = [keys.index(key) for key in _INDEX_HEADINGS + _NAME_HEADINGS if key in keys]
    for i in candidates + [1 - column] * (len(keys) == 2):
        if i in numeric and i != column and any(_index(row[i]) in ("0", "1") for row in rows):
            return _by_index(zip((row[i] for row in rows), names))
    return names


def _from_lines(text: str) -> list[str]:
    lines = [line.strip() for line in text.split("\n")] if text else []
    filled = [line for line in lines if line and not _COMMENT.match(line)]
    if filled and all(_key(word) in _NAME_HEADINGS + _INDEX_HEADINGS for word in filled[0].split()):
        filled = filled[1:]
    matches = [match for line in filled if (match := _NUMBERED.fullmatch(line))]
    numbered = len(matches) == len(filled) and _if_classes([(match[1], match[2]) for match in matches])
    last = [(number, name.rstrip()) for name, _, number in (line.rpartition(" ") for line in filled)]
    if len({name for _, name in last} - {""}) == len(last) > 2 and {x for x, _ in last} == {
        *map(str, range(len(last)))
    }:
        numbered = numbered or _by_index(last)  # "airfield 0", as Places365 has them
    names = numbered or lines
    if names[1:] and all(_PYTHON_STRING.fullmatch(name) for name in names if name):  # a literal without its brackets
        return [name.removesuffix(",")[1:-1].replace('""', '"') for name in names]
    return list(map(_unquoted, names))


def _rows(text: str, delimiter: str) -> list[list[str]]:
    """Those that are not empty; none at all if its quotes are not those of CSV."""
    lines = io.StringIO(re.sub(r'" +(?=[,;\t|]|$)', '"', text, flags=re.MULTILINE))
    try:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        return [cells for row in rows if any(cells := [cell.strip() for cell in row])]
    except csv.Error:
        return []


def _unquoted(name: str) -> str:
    return match[1].replace('""', '"') if (match := _QUOTED.fullmatch(name)) else name


def _key(heading: Any) -> str:
    return "".join(filter(str.isalnum, str(heading).lower()))


def _index(cell: Any) -> str | None:
    """Its digits, if it could be a class's index."""
    match = _INDEX.fullmatch(str(cell).strip()) if isinstance(cell, str | int | float) else None
    return match and str(int(match[1]))


def _if_classes(pairs: Sequence[tuple[str, str]]) -> list[str] | None:
    """None unless the numbers are indices of classes. In "1 euro", "2 euro", "5 euro" they belong to the names."""
    names = {int(digits): name for number, name in pairs if (digits := _index(number))}
    if not names or len(names) < len(pairs) or min(names) > 1 or max(names) > 2 * len(names):
        return None
    if 2 * len({name.removesuffix("s") for name in names.values()}) <= len(names):
        return None
    return _by_index(names.items())


def _by_index(pairs: Iterable[tuple[Any, str]]) -> list[str]:
    names: dict[int, str] = {}
    for number, name in pairs:
        if not (digits := _index(number)):
            raise ValueError(f"{name!r} has {number!r} in place of an index")
        if names.setdefault(int(digits), name) != name:
            raise ValueError(f"{names[int(digits)]!r} and {name!r} both have the index {digits}")
    return [names.get(index, "") for index in range(max(names, default=-1) + 1)]
