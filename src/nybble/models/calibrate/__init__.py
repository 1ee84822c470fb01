"""Sample inputs, and the methods that fit a quantized weight to them."""
