"""Kernel choices that `tflrun tune` measured, stored in the user's cache folder."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import NamedTemporaryFile

import platformdirs

from tflrun.opencl.device import Device

# The version that began this file format, not the package's: choices outlive an upgrade. One whose step or kernel no
# longer exists matches nothing, and the rules decide.
_FORMAT = "0.1.0"


def path(device: Device) -> Path:
    identity = hashlib.sha256(f"{device.platform}\n{device.name}\n{device.driver}".encode()).hexdigest()[:16]
    kernels = "-portable" * device.only_portable
    return platformdirs.user_cache_path("tflrun") / f"tuning-{_FORMAT}-{identity}{kernels}.json"


def stored(device: Device) -> dict[str, str]:
    """The device's choices; none if the file is missing or damaged. A choice only selects among valid kernels."""
    try:
        choices = json.loads(path(device).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return choices if isinstance(choices, dict) else {}


def store(device: Device, choices: Mapping[str, str]) -> Path:
    file = path(device)
    file.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
        json.dump({**stored(device), **choices}, draft, indent=0, sort_keys=True)
    os.replace(draft.name, file)
    return file
