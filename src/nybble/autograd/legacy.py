"""The first int8 product of bitsandbytes: both operands quantized vector by vector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.autograd.gradients import as_rows, straight_through
from nybble.functional.legacy.igemm import check_matmul, igemm
from nybble.functional.legacy.vectorwise import vectorwise_mm_dequant, vectorwise_quant

_INT8_TYPES = ("vector", "row", "linear", "truncated-vector")


def _product(left: Tensor, right: Tensor, bits: int, quant_type: str) -> Tensor:
    if bits != 8 or not left.numel() or not right.numel():
        return left @ right.to(left.dtype)
    left_codes, left_scales = vectorwise_quant(left, -1, quant_type)
    right_codes, right_scales = vectorwise_quant(right, -2, quant_type)
    product = igemm(left_codes, right_codes)
    result = vectorwise_mm_dequant(product, left_scales, right_scales, left.dtype, quant_type)
    if not torch.is_grad_enabled():
        return result
    return straight_through(result, left @ right.to(left.dtype))


class MatMul8bit(torch.autograd.Function):
    """`A @ B` for 2 by 2, 3 by 2 or 3 by 3 dimensions, in the dtype of `A`.

    `precision` gives the bits of the product, the gradient of `B` and that of `A`. They are 8 by
    default; any other value means floating point.
    """

    @staticmethod
    def forward(
        ctx: Any,
        A: Tensor,
        B: Tensor,
        out: Tensor | None = None,
        quant_type: str = "vector",
        precision: Sequence[int] | None = None,
    ) -> Tensor:
        ctx.precision, ctx.quant_type = precision or (8, 8, 8), quant_type
        if quant_type not in _INT8_TYPES or len(ctx.precision) != 3:
            raise ValueError(
                f"quant_type must be one of {', '.join(_INT8_TYPES)} and precision three numbers, "
                f"got {quant_type!r} and {precision}"
            )
        shape = check_matmul(A, B, None, False, False, None)
        if out is not None and out.shape != shape:
            raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}")
        ctx.save_for_backward(A, B)
        result = _product(A, B, ctx.precision[0], quant_type)
        if out is None:
            return result
        ctx.mark_dirty(out)
        return out.copy_(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (A, B), needed = ctx.saved_tensors, ctx.needs_input_grad
        grad_A = grad_B = None
        if needed[0]:
            grad_A = _product(grad, B.mT, ctx.precision[2], ctx.quant_type)
        if needed[1]:
            left, right = (A, grad) if B.dim() == 3 else (as_rows(A), as_rows(grad))
            grad_B = _product(left.mT, right, ctx.precision[1], ctx.quant_type)
        return (grad_A, grad_B, None, None, None)[: len(needed)]


def matmul_cublas(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    quant_type: str = "vector",
    precision: Sequence[int] | None = None,
) -> Tensor:
    """Return `A @ B` by `MatMul8bit`: float [..., M, K] by [..., K, N], in the dtype of `A`."""
    return MatMul8bit.apply(A, B, out, quant_type, precision)


mm_cublas = bmm_cublas = matmul_cublas


def supports_igemmlt(device: torch.device) -> bool:
    """Always true: the integer product runs on every device."""
    return True
