"""8-bit codes with a scale for each block."""
