"""`read` gives the class names in a label file, as `Predictor` takes them."""

from tflrun.metadata.labels import read

__all__ = ["read"]
