"""Rewrites from one `Graph` to another."""
