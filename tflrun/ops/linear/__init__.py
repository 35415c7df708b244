"""Layers with weights: convolutions, fully connected layers and matrix products."""
