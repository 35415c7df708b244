"""Passes that recognise a computation spread over several operators, and put one of `ops.fused` in its place."""
