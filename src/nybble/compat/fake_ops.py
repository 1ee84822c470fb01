"""The shapes and dtypes that the ops of `torch_ops` return, for compilers. Sizes may be symbols."""

import math
from typing import Any

import torch
from torch import Tensor


def _empty(A: Tensor, dtype: torch.dtype, *shape: Any) -> Tensor:
    return A.new_empty(shape, dtype=dtype)


def _absmax(A: Tensor, blocksize: int) -> Tensor:
    return _empty(A, torch.float32, (A.numel() + blocksize - 1) // blocksize)


def nothing(*args: Any) -> None:
    """For an op that only writes to its arguments."""


def quantize_blockwise(A: Tensor, code: Tensor, blocksize: int) -> Any:
    return _empty(A, torch.uint8, *A.shape), _absmax(A, blocksize)


def dequantize_blockwise(A: Tensor, absmax: Any, code: Any, blocksize: int, dtype: Any) -> Any:
    return _empty(A, dtype, *A.shape)


def quantize_4bit(A: Tensor, blocksize: int, quant_type: str, storage: torch.dtype) -> Any:
    per_item = 2 * storage.itemsize
    return _empty(A, storage, (A.numel() + per_item - 1) // per_item, 1), _absmax(A, blocksize)


def dequantize_4bit(A: Tensor, *args: Any) -> Any:
    *_, shape, dtype = args
    return _empty(A, dtype, *shape)


def gemm_4bit(A: Tensor, B: Tensor, shapeB: list[int], *rest: Any) -> Any:
    return _empty(A, A.dtype, *A.shape[:-1], shapeB[0])


gemv_4bit = gemm_4bit


def int8_vectorwise_quant(A: Tensor, threshold: float = 0.0) -> Any:
    columns = None
    if threshold:
        columns = _empty(A, torch.int64, torch.library.get_ctx().new_dynamic_size())
    scales = _empty(A, torch.float32, math.prod(A.shape[:-1]))
    return _empty(A, torch.int8, *A.shape), scales, columns


def int8_double_quant(A: Tensor, threshold: float = 0.0) -> Any:
    codes, scales, columns = int8_vectorwise_quant(A, threshold)
    return codes, torch.empty_like(codes), scales, _empty(A, torch.float32, A.shape[-1]), columns


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Any:
    return _empty(A, torch.float32, *A.shape)


def int8_linear_matmul(A: Tensor, B: Tensor) -> Any:
    return _empty(A, torch.int32, *A.shape[:-1], B.shape[-2])


def int8_mm_dequant(A: Tensor, rows: Any, columns: Any, dtype: Any = None, bias: Any = None) -> Any:
    return _empty(A, dtype or torch.float16, *A.shape)


def int8_scaled_mm(
    A: Tensor, B: Tensor, rows: Any, columns: Any, bias: Any = None, dtype: Any = None
) -> Any:
    return int8_mm_dequant(int8_linear_matmul(A, B), rows, columns, dtype)


def int8_mixed_scaled_mm(
    A: Tensor, CA: Tensor, CB: Tensor, SCA: Any, SCB: Any, columns: Any = None, bias: Any = None
) -> Any:
    outliers = A.new_empty(0 if columns is None else (*A.shape[:-1], columns.shape[0]))
    return int8_scaled_mm(CA, CB, SCA, SCB, bias, A.dtype), outliers
