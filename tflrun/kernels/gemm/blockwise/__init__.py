"""Products with integer weights that have a scale for each block of the reduction."""
