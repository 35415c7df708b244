"""Running a model: stages, loops and variables, on a device or on NumPy."""
