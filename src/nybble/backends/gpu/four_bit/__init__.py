"""NF4 and FP4: quantizing, decoding, and the product with a packed weight."""
