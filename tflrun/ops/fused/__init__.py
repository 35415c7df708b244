"""The operators that `compiler.patterns` puts in the place of several of a file's.

Their option `layouts` has for each operand the axes, as lengths and strides, along which the operator reads it.
"""
