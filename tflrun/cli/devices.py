"""`tflrun devices`."""

from typing import Any

import click

from tflrun.cli.common import json_option, note, print_json, print_table

_FEATURES = {
    "mma": "tensor cores",
    "ptx": "dp4a",
    "integer_dot": "integer dot",
    "sub_groups": "sub-groups",
    "persistent": "one launch",
}


@click.command("devices")
@json_option
def command(as_json: bool) -> None:
    """List the devices, best first, and why any is unusable."""
    from tflrun.opencl.discovery import ADVICE, devices, selector

    found: list[dict[str, Any]] = [
        {
            "name": device.name,
            "selector": selector(device),
            "kind": device.kind,
            "platform": device.platform,
            "driver": device.driver,
            "features": []
            if device.problem
            else [name for key, name in _FEATURES.items() if getattr(device.caps, key)],
            "usable": device.problem is None,
            "problem": device.problem,
        }
        for device in devices()
    ]
    if not any(device["usable"] for device in found):
        note(f"No usable OpenCL device was found; {ADVICE}.")
    found.append(
        {
            "name": "numpy",
            "selector": "numpy",
            "kind": "host",
            "platform": "NumPy",
            "driver": "",
            "features": [],
            "usable": True,
            "problem": None,
        }
    )
    if as_json:
        return print_json(found)
    rows = (
        (d["selector"], d["name"], f"{d['platform']} {d['driver']}", ", ".join(d["features"]), d["problem"] or "usable")
        for d in found
    )
    return print_table(["--device", "Name", "Driver", "Features", "Status"], rows)
