"""Operators that read or write at indices that come from data."""
