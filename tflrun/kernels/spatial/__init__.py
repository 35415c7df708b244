"""The kernels of the headline operators: space to batch, batch to space and the resizes."""
