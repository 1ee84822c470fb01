"""The product with a frozen 4-bit weight."""

import warnings
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.autograd.autocast import autocast_input
from nybble.autograd.gradients import bias_gradient
from nybble.formats.quant_state import QuantState
from nybble.functional.four_bit import packed_operand
from nybble.functional.legacy.states import AnyState, four_bit_state
from nybble.ops.shortcuts import Shortcuts


class MatMul4Bit(torch.autograd.Function):
    """`A @ W.T + bias` for the packed weight `B`, with gradients for `A` and `bias`.

    It keeps only the packed weight for the backward pass. With `transpose` off it is `A @ W`.

    Shapes and dtypes are those of `matmul_4bit`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        A: Tensor,
        B: Tensor,
        out: Tensor | None = None,
        bias: Tensor | None = None,
        quant_state: AnyState | None = None,
        transpose: bool = True,
    ) -> Tensor:
        ctx.state, ctx.transpose = four_bit_state(quant_state), transpose
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.save_for_backward(B)
        operand = packed_operand(B, ctx.state)
        if out is None:
            return ops.matmul_4bit(A, *operand, bias, transpose)
        ctx.mark_dirty(out)
        return ops.matmul_4bit(A, *operand, bias, transpose, out=(out,))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (stored,) = ctx.saved_tensors
        needed = ctx.needs_input_grad
        grad_input = grad_bias = None
        if needed[0]:
            grad_input = _product(grad, stored, ctx.state, None, not ctx.transpose)
        if ctx.bias_dtype is not None and needed[3]:
            grad_bias = bias_gradient(grad, ctx.bias_dtype)
        return (grad_input, None, None, grad_bias, None, None)[: len(needed)]


def _needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    """An autograd.Function costs more than a small product, so it is used only then."""
    return torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False))


def _product(
    x: Tensor, stored: Tensor, state: QuantState, bias: Tensor | None, transpose: bool
) -> Tensor:
    if _needs_gradient(x, bias):
        return MatMul4Bit.apply(x, stored, None, bias, state, transpose)
    return ops.matmul_4bit(x, *packed_operand(stored, state), bias, transpose)


def linear_4bit(
    x: Tensor,
    stored: Tensor,
    state: QuantState,
    bias: Tensor | None,
    shortcuts: Shortcuts | None = None,
) -> Tensor:
    """`torch.nn.functional.linear` for a packed weight."""
    x = autocast_input(x)
    if shortcuts is None or torch.compiler.is_compiling() or _needs_gradient(x, bias):
        return _product(x, stored, state, bias, True)
    fixed: list[Any] = [stored, state.absmax]
    settings: tuple[Any, ...] = state.shape, state.blocksize, state.quant_type
    if (inner := state.state2) is not None:
        fixed += inner.absmax, inner.code, state.offset
        settings += (inner.blocksize,)
    if bias is not None:
        fixed.append(bias)
        settings += (getattr(bias, "dtype", None),)

    def others() -> tuple[Any, ...]:
        return *packed_operand(stored, state), bias, True

    return shortcuts.call(ops.matmul_4bit, x, fixed, settings, others)


def matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: AnyState,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Return `A @ W.T + bias`, with gradients for `A` and `bias`.

    Args:
        A: [..., K] in float32, float16 or bfloat16.
        B, quant_state: what `quantize_4bit` returned for the [N, K] weight W. `B.t()` means the
            same. A weight stored as [K, N], with K and N different, gives `A @ W` and a warning.
        out: an optional buffer for the result.
        bias: [N], in any of those dtypes.

    Returns:
        [..., N] in the dtype of `A`, or in autocast's.
    """
    if not isinstance(A, Tensor):
        raise TypeError(f"A must be a tensor, got {type(A).__name__}")
    state = four_bit_state(quant_state)
    shape = state.shape or ()
    transpose = not (len(shape) == 2 and A.dim() and shape[0] == A.shape[-1] != shape[1])
    if not transpose:
        warnings.warn(
            f"matmul_4bit got a weight stored as [in, out] = {list(shape)}; "
            "quantize it as [out, in], which is also faster",
            DeprecationWarning,
            stacklevel=2,
        )
    A = autocast_input(A)
    if out is None:
        return _product(A, B, state, bias, transpose)
    return MatMul4Bit.apply(A, B, out, bias, state, transpose)
