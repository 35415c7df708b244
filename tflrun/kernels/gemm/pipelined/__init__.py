"""The matrix product for throughput: large tiles, loaded several stages ahead of the inner product."""
