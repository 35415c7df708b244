"""`tflrun ops`."""

from typing import Any

import click

from tflrun.cli.common import json_option, print_json, print_table, say


@click.command("ops")
@json_option
def command(as_json: bool) -> None:
    """List the operators and their types."""
    from tflrun.ops import REGISTRY

    found: list[dict[str, Any]] = [
        {"name": name, "builtin": entry.builtin, "dtypes": list(entry.dtypes), "on_device": entry.on_device}
        for name, entry in sorted(REGISTRY.items())
    ]
    if as_json:
        return print_json(found)
    rows = (
        (
            op["name"] + " (custom)" * (not op["builtin"]),
            "device" if op["on_device"] else "host",
            ", ".join(op["dtypes"]),
        )
        for op in found
    )
    print_table(["Operator", "Runs on", "Types of its main input"], rows)
    builtin = sum(op["builtin"] for op in found)
    return say(f"{builtin} builtin and {len(found) - builtin} custom operators")
