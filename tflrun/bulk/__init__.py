"""A folder of inputs to a file of results."""
