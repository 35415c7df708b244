"""The matrix-vector product of a GPU."""
