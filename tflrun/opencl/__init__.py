"""Devices, buffers and launches: the only package that calls PyOpenCL."""

import os


def chosen_name(wanted: str | None) -> str:
    """The device that a user asks for, by an argument or else by the environment."""
    return (wanted or os.environ.get("TFLRUN_DEVICE", "")).strip() or "auto"
