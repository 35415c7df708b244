"""Input-stationary products on tensor cores, for convolutions whose reduction is short enough for the registers."""
