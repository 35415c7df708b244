"""The names that `tf.lite` keeps under `experimental`."""

from tflrun.interpreter import OpResolverType, load_delegate

__all__ = ["OpResolverType", "load_delegate"]
