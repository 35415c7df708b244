"""Operators that keep state from one step of time to the next: LSTM, RNN and SVDF."""

from tflrun.ops.recurrent import operators, svdf

__all__ = ["operators", "svdf"]
