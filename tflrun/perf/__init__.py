"""Timing, profiling, rooflines and autotuning."""
