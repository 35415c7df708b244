"""PyOpenCL, imported without its cache. The rest of the package takes `cl` from here."""

import os

__all__ = ["cl"]

# PyOpenCL keeps pickles for every kernel, and fails if their folder is damaged or read-only. Its only switch is a
# variable that it reads on import. A program that has imported PyOpenCL itself, or set the variable, keeps its choice.
if _unset := "PYOPENCL_NO_CACHE" not in os.environ:
    os.environ["PYOPENCL_NO_CACHE"] = "1"
try:
    import pyopencl as cl
finally:
    if _unset:
        del os.environ["PYOPENCL_NO_CACHE"]
