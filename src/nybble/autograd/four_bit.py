"""The product with a frozen 4-bit weight."""

import warnings
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.autograd.autocast import autocast_input
from nybble.autograd.linear import gradients, linear, save
from nybble.formats.state_lists import AnyState, four_bit_state
from nybble.formats.weights.four_bit import with_state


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
        weight = with_state(B, four_bit_state(quant_state))
        save(ctx, A, bias, None, weight, transpose)
        if out is not None:
            ctx.mark_dirty(out)
        return ops.linear(A, weight, bias, transpose, out=(out,))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        grad_input, grad_bias, _ = gradients(ctx, grad, needed[0], any(needed[3:4]), False)
        return (grad_input, None, None, grad_bias, None, None)[: len(needed)]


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
    if out is None:
        return linear(A, with_state(B, state), bias, transpose)
    return MatMul4Bit.apply(autocast_input(A), B, out, bias, state, transpose)
