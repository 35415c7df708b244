"""Comparing tflrun's results with LiteRT's."""
