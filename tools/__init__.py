"""Scripts for developers: making and fetching models, and benchmarks."""
