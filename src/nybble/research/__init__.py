"""Simulated fp8 products and layers, under the names of `bitsandbytes.research`."""

from nybble.autograd.int8 import matmul as switchback_bnb
from nybble.research import nn
from nybble.research.fp8 import matmul_fp8_global, matmul_fp8_mixed

__all__ = ["matmul_fp8_global", "matmul_fp8_mixed", "nn", "switchback_bnb"]
