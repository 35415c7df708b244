"""What every package shares: the operand/operator table, limits, fixed-point arithmetic and files."""
