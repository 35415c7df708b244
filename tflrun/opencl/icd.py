"""PyOpenCL's ICD loader through ctypes, whose calls free the GIL and need not wait for PyOpenCL's slow import."""

import ctypes
import os
import sys
import threading
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from tflrun.opencl import pocl

_MOST_PLATFORMS = 16
_EVERY_TYPE = ctypes.c_uint64(0xFFFFFFFF)
_LOCK = threading.Lock()


def function(extension: str, name: str) -> Any:
    """From the OpenCL library that PyOpenCL's `extension` module is linked with, or None."""
    return getattr(ctypes.CDLL(extension), name, None)


def load_drivers(extension: str) -> None:
    """Do the slow part of listing devices while other threads can run."""
    platforms, count = (ctypes.c_void_p * _MOST_PLATFORMS)(), ctypes.c_uint()
    with _LOCK:
        if (listing := function(extension, "clGetPlatformIDs")) and not listing(len(platforms), platforms, None):
            for platform in map(ctypes.c_void_p, filter(None, platforms)):
                function(extension, "clGetDeviceIDs")(platform, _EVERY_TYPE, 0, None, ctypes.byref(count))


def load_drivers_early() -> None:
    """In a thread, for a program that owns its process and is about to import NumPy and PyOpenCL.

    It sets now what those imports would, since a variable that is added while a driver reads another can crash it.
    """
    package = None if "pyopencl" in sys.modules else find_spec("pyopencl")
    found = package and PathFinder.find_spec("_cl", package.submodule_search_locations)
    if found and found.origin:
        pocl.ensure_cache()
        os.environ["PYOPENCL_HOME"] = os.path.dirname(found.origin)
        os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
        os.environ.setdefault("OPENBLAS_MAIN_FREE", "1")
        threading.Thread(target=load_drivers, args=[found.origin]).start()
