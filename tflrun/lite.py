"""The names of `tf.lite`, for `import tflrun as tf`."""

from tflrun import experimental
from tflrun.interpreter import Interpreter

__all__ = ["Interpreter", "experimental"]
