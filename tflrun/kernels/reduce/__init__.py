"""Reductions, softmax, scans and the Fourier transform."""
