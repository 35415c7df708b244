"""Rewrite the table in docs/operators.md from the registry: `python -m tools.operator_table`."""

import re
from pathlib import Path

from tflrun.ops import REGISTRY

PAGE = Path(__file__).parent.parent / "docs/operators.md"


def table():
    rows = (
        f"| {name}{'' if entry.builtin else ' (custom)'} | {', '.join(entry.dtypes) or 'any'} | {entry.remark} |\n"
        for name, entry in sorted(REGISTRY.items())
    )
    return "| Operator | Types of its main input | Remark |\n|---|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"\| Operator \| Types.*\n(\|.*\n)*", table(), PAGE.read_text()))
