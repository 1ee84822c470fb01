"""Differentiable products with quantized weights."""

from nybble.autograd.four_bit import MatMul4Bit, matmul_4bit
from nybble.autograd.int8 import MatMul8bitFp, MatMul8bitLt, MatmulLtState, matmul
from nybble.autograd.legacy import (
    MatMul8bit,
    bmm_cublas,
    matmul_cublas,
    mm_cublas,
    supports_igemmlt,
)
from nybble.autograd.outlier_pool import GlobalOutlierPooler
from nybble.functional.legacy.layouts import (
    get_inverse_transform_indices,
    get_tile_inds,
    undo_layout,
)

__all__ = [
    "GlobalOutlierPooler",
    "MatMul4Bit",
    "MatMul8bit",
    "MatMul8bitFp",
    "MatMul8bitLt",
    "MatmulLtState",
    "bmm_cublas",
    "get_inverse_transform_indices",
    "get_tile_inds",
    "matmul",
    "matmul_4bit",
    "matmul_cublas",
    "mm_cublas",
    "supports_igemmlt",
    "undo_layout",
]

# After the names that it repeats.
from nybble.autograd import _functions  # noqa: F401  # isort: skip
