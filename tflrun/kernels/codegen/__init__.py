"""From configured kernels to OpenCL C programs."""
