"""Convolution as an implicit GEMM of patches and weights. It also serves fully connected layers."""
