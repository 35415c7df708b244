"""Each kind of input file, and its preprocessing. Decoding processes import these, so they stay light."""
