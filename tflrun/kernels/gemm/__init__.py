"""Convolution as a matrix product of patches and weights. It also serves fully connected layers."""
