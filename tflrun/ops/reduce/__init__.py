"""Reductions, pooling, softmax and normalisation."""
