"""Products whose operands are rounded to a 256-entry code and then multiplied in floating point.

They show what a number format would do to training. They are not faster.
"""

from typing import Any

import torch
from torch import Tensor

from nybble.autograd.gradients import as_rows, straight_through
from nybble.functional import dequantize, dequantize_blockwise, quantize, quantize_blockwise
from nybble.ops.checks import check_features, check_matrix


def blocksize_for(features: int) -> int:
    """Return the smallest power of two from 64 to 4096 that covers `features`, if one does."""
    return min(max(1 << (features - 1).bit_length(), 64), 4096)


def _rounded(values: Tensor, code: Tensor, blocksize: int | None = None) -> Tensor:
    if blocksize is None:
        return dequantize(*quantize(values, code)).to(values.dtype)
    return dequantize_blockwise(*quantize_blockwise(values, code, blocksize=blocksize))


class _MatMulFP8(torch.autograd.Function):
    """Block sizes of None mean one scale for each tensor, and a rounded gradient of B."""

    @staticmethod
    def forward(
        ctx: Any,
        A: Tensor,
        B: Tensor,
        fw_code: Tensor,
        bw_code: Tensor,
        sizes: tuple[int | None, int | None],
    ) -> Tensor:
        left, right = _rounded(A, fw_code, sizes[0]), _rounded(B, fw_code).to(A.dtype)
        ctx.bw_code, ctx.blocksize = bw_code, sizes[1]
        ctx.save_for_backward(left if sizes[0] is None else A, right, A, B)
        return left @ right

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right, A, B), needed = ctx.saved_tensors, ctx.needs_input_grad
        left, right = straight_through(left, A), straight_through(right, B)
        grad = grad.to(left.dtype)
        rounded = straight_through(_rounded(grad, ctx.bw_code, ctx.blocksize), grad)
        grad_A = rounded @ right.T if needed[0] else None
        for_B = rounded if ctx.blocksize is None else grad
        grad_B = as_rows(left).T @ as_rows(for_B) if needed[1] else None
        return grad_A, grad_B, None, None, None


def _matmul(
    A: Tensor, B: Tensor, fw_code: Tensor, bw_code: Tensor, out: Tensor | None, sizes: Any
) -> Tensor:
    check_matrix("B", B)
    check_features(A, len(B))
    result = _MatMulFP8.apply(A, B, fw_code, bw_code, sizes)
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out must have shape {tuple(result.shape)}, got {tuple(out.shape)}")
    return result if out is None else out.copy_(result)


def matmul_fp8_global(
    A: Tensor,
    B: Tensor,
    fw_code: Tensor,
    bw_code: Tensor,
    out: Tensor | None = None,
    bsz: int = -1,
    bsz2: int = -1,
) -> Tensor:
    """Return `A @ B` for `A` [..., K] and `B` [K, N], each rounded to `fw_code` with one scale.

    The incoming gradient is rounded to `bw_code` in the same way. The block sizes have no effect.
    """
    return _matmul(A, B, fw_code, bw_code, out, (None, None))


def matmul_fp8_mixed(
    A: Tensor,
    B: Tensor,
    fw_code: Tensor,
    bw_code: Tensor,
    out: Tensor | None = None,
    bsz: int = -1,
    bsz2: int = -1,
) -> Tensor:
    """Like `matmul_fp8_global`, but `A` is rounded in blocks of `bsz` and the gradient of `bsz2`.

    A size of -1 follows the number of features. The gradient of `B` is not rounded at all.
    """
    check_matrix("B", B)
    sizes = [
        blocksize_for(features) if size == -1 else size
        for size, features in zip((bsz, bsz2), B.shape, strict=True)
    ]
    return _matmul(A, B, fw_code, bw_code, out, sizes)
