"""Devices, buffers and launches: the only package that calls PyOpenCL."""
