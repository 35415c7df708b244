"""Shape-generic kernels: their sizes are arguments, so that a new input length needs no build."""
