"""Generated models, by operator family. Importing a family adds its cases to `CASES`."""

from cases import conv, detection, elementwise, functions, graphs, movement, rearrange, reduce, spatial  # noqa: F401
from cases.base import CASES

__all__ = ["CASES"]
