"""Row-wise int8: quantizing, and the integer products."""
