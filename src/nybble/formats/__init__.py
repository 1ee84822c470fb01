"""What is stored: codebooks, block scales, quantization state and checkpoint keys."""
