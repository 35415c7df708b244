"""Spectrograms and Fourier transforms."""
