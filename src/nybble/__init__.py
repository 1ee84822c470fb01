"""Low-bit tensors, layers and optimizers for PyTorch."""

from nybble import autograd, functional, nn, utils
from nybble.autograd import MatMul4Bit, matmul_4bit
from nybble.models import QuantizationReport, quantize_model
from nybble.ops.selection import use_backend

__version__ = "0.1.0"

__all__ = [
    "MatMul4Bit",
    "QuantizationReport",
    "autograd",
    "functional",
    "matmul_4bit",
    "nn",
    "quantize_model",
    "use_backend",
    "utils",
]
