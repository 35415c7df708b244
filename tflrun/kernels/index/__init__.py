"""Kernels whose addresses come from data: gather, sort, segments and non-maximum suppression."""
