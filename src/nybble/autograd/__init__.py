"""Differentiable products with quantized weights."""

from nybble.autograd.four_bit import MatMul4Bit, matmul_4bit

__all__ = ["MatMul4Bit", "matmul_4bit"]
