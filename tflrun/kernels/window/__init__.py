"""Sliding windows over NHWC tensors: depthwise convolution, pooling and padding."""
