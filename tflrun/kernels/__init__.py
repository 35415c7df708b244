"""Device work, described without reference to TFLite opcodes or to an OpenCL driver.

A `Value` says how each element of a tensor is computed; a `Kernel` says how a device stores one.
"""
