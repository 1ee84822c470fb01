"""Low-bit tensors, layers and optimizers for PyTorch."""

from nybble import autograd, functional, nn, optim, research, utils
from nybble.autograd import (
    GlobalOutlierPooler,
    MatMul4Bit,
    MatMul8bitLt,
    MatmulLtState,
    bmm_cublas,
    matmul,
    matmul_4bit,
    matmul_cublas,
    mm_cublas,
)
from nybble.models import MergeReport, QuantizationReport, load_model, merge_lora, quantize_model
from nybble.ops.selection import use_backend

__version__ = "0.1.0"

__all__ = [
    "GlobalOutlierPooler",
    "MatMul4Bit",
    "MatMul8bitLt",
    "MatmulLtState",
    "MergeReport",
    "QuantizationReport",
    "autograd",
    "bmm_cublas",
    "functional",
    "load_model",
    "matmul",
    "matmul_4bit",
    "matmul_cublas",
    "merge_lora",
    "mm_cublas",
    "nn",
    "optim",
    "quantize_model",
    "research",
    "use_backend",
    "utils",
]
