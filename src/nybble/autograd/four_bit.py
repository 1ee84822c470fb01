"""The product with a frozen 4-bit weight."""

import warnings
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.autograd.autocast import autocast_input
from nybble.autograd.gradients import bias_gradient
from nybble.formats.quant_state import QuantState
from nybble.formats.state_lists import AnyState, four_bit_state
from nybble.functional.four_bit import packed_operand
from nybble.ops.shortcuts import Shortcuts

LayerShortcuts = tuple[Shortcuts, Shortcuts]  # of the forward and the backward product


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


class _Linear4Bit(torch.autograd.Function):
    """`MatMul4Bit` for a layer, which repeats its checked calls in both directions."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        stored: Tensor,
        state: QuantState,
        shortcuts: LayerShortcuts,
    ) -> Tensor:
        ctx.context = state, shortcuts[1], None if bias is None else bias.dtype
        ctx.save_for_backward(stored)
        return _repeated(x, stored, state, bias, True, shortcuts[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (stored,), (state, shortcuts, bias_dtype) = ctx.saved_tensors, ctx.context
        needs_input, needs_bias = ctx.needs_input_grad[:2]
        grad_input = None
        # A second derivative and compiled autograd must both see the product.
        if needs_input and (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            grad_input = _product(grad, stored, state, None, False)
        elif needs_input:
            grad_input = _repeated(grad, stored, state, None, False, shortcuts)
        return grad_input, bias_gradient(grad, bias_dtype) if needs_bias else None, None, None, None


def _needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    """An autograd.Function costs more than a small product, so it is used only then."""
    return torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False))


def _product(
    x: Tensor, stored: Tensor, state: QuantState, bias: Tensor | None, transpose: bool
) -> Tensor:
    if _needs_gradient(x, bias):
        return MatMul4Bit.apply(x, stored, None, bias, state, transpose)
    return ops.matmul_4bit(x, *packed_operand(stored, state), bias, transpose)


def _repeated(
    x: Tensor,
    stored: Tensor,
    state: QuantState,
    bias: Tensor | None,
    transpose: bool,
    shortcuts: Shortcuts,
) -> Tensor:
    fixed: list[Any] = [stored, state.absmax]
    inner = state.state2
    if inner is not None:
        fixed += inner.absmax, inner.code, state.offset
    if bias is not None:
        fixed.append(bias)
    settings = (
        state.shape,
        state.blocksize,
        state.quant_type,
        inner is not None and inner.blocksize,
        len(fixed),
    )
    if (out := shortcuts.repeat(x, bias, fixed, settings)) is not None:
        return out
    arguments = x, *packed_operand(stored, state), bias, transpose
    return shortcuts.call(ops.matmul_4bit, arguments, fixed, settings)


def linear_4bit(
    x: Tensor,
    stored: Tensor,
    state: QuantState,
    bias: Tensor | None,
    shortcuts: LayerShortcuts | None = None,
) -> Tensor:
    """`torch.nn.functional.linear` for a packed weight."""
    if torch._C._is_any_autocast_enabled():
        x = autocast_input(x)
    if shortcuts is None:
        return _product(x, stored, state, bias, True)
    if torch.is_grad_enabled() and _needs_gradient(x, bias):
        return _Linear4Bit.apply(x, bias, stored, state, shortcuts)
    return _repeated(x, stored, state, bias, True, shortcuts[0])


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
