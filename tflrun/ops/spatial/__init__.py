"""The five headline operators, each in a file of its name."""
