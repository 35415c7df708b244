"""Devices, buffers and launches: the only package that calls PyOpenCL."""

import os

# PyOpenCL keeps pickles for every kernel, and fails if their folder is damaged or read-only. Its only switch is a
# variable that it reads on import. A program that has imported PyOpenCL itself, or set the variable, keeps its choice.
if "PYOPENCL_NO_CACHE" not in os.environ:
    os.environ["PYOPENCL_NO_CACHE"] = "1"
    try:
        import pyopencl  # noqa: F401
    finally:
        del os.environ["PYOPENCL_NO_CACHE"]
