"""LLM.int8: the product with a row-wise int8 weight, frozen or trained."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.autograd.autocast import autocast_input
from nybble.autograd.gradients import bias_gradient, compute_dtype, weight_gradient
from nybble.functional.int8 import dequantize_rows
from nybble.ops.int8 import check_threshold
from nybble.ops.shortcuts import Shortcuts


@dataclasses.dataclass(eq=False)
class MatmulLtState:
    """The settings of an int8 product, and its quantized weight.

    Attributes:
        CB, SCB: int8 [N, K] and float32 [N], the weight's codes and row scales.
        threshold: input columns with an entry of this magnitude stay in floating point; 0 is off.
        has_fp16_weights: the weight is in floating point, and is quantized anew at each call.

    The other fields are those of bitsandbytes, and have no effect. `idx` stays None, because
    listing the outlier columns would wait for the device.
    """

    force_no_igemmlt: bool = False
    CB: Tensor | None = None
    SB: Any = None
    SCB: Tensor | None = None
    SBt: Any = None
    CBt: Tensor | None = None
    subB: Tensor | None = None
    outlier_pool: Any = None
    idx: Tensor | None = None
    threshold: float = 0.0
    has_fp16_weights: bool = True
    is_training: bool = True
    CxB: Tensor | None = None
    CxBt: Tensor | None = None
    formatB: str | None = None
    use_pool: bool = False
    has_accumulated_gradients: bool = False
    memory_efficient_backward: bool = False

    def reset_grads(self) -> None:
        """Forget the quantized weight."""
        self.CB = self.SCB = None

    def quantized(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes and scales that stand for `weight`."""
        codes, scales = self.CB, self.SCB
        if weight.dtype == torch.int8:
            if scales is None:
                raise ValueError("an int8 weight needs its row scales in state.SCB")
            return weight, scales
        # No cache would be safe: fused optimizers and `.data` change a weight unnoticed.
        if self.has_fp16_weights or codes is None or scales is None:
            if torch.compiler.is_compiling():
                return ops.int8_quantize_rows(weight, 0.0)[:2]
            with torch.inference_mode(False):  # what is kept may later be saved for a backward pass
                codes, scales, _ = ops.int8_quantize_rows(weight, 0.0)
            self.CB, self.SCB = codes, scales
        return codes, scales


def _save(
    ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, codes: Tensor, scales: Tensor
) -> None:
    ctx.dtypes = weight.dtype, None if bias is None else bias.dtype
    ctx.save_for_backward(x if weight.requires_grad else None, codes, scales)


def _backward(
    ctx: Any, grad: Tensor, needs_input: bool, needs_bias: bool
) -> tuple[Tensor | None, ...]:
    """Return the gradients of input, weight and bias, all in floating point."""
    x, codes, scales = ctx.saved_tensors
    weight_dtype, bias_dtype = ctx.dtypes
    dtype, grad_input = compute_dtype(grad), None
    if needs_input:
        grad_input = (grad.to(dtype) @ dequantize_rows(codes, scales, dtype)).to(grad.dtype)
    return (
        grad_input,
        None if x is None else weight_gradient(grad, x).to(weight_dtype),
        bias_gradient(grad, bias_dtype) if needs_bias else None,
    )


class _Int8Linear(torch.autograd.Function):
    """`weight` is only where the gradient goes; `codes` and `scales` are what is multiplied."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        codes: Tensor,
        scales: Tensor,
        threshold: float,
    ) -> Tensor:
        _save(ctx, x, codes if weight is None else weight, bias, codes, scales)
        return ops.int8_linear(x, codes, scales, bias, threshold)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        return *_backward(ctx, grad, needed[0], needed[2]), None, None, None


def linear_int8(
    x: Tensor,
    weight: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    threshold: float,
    shortcuts: Shortcuts | None = None,
) -> Tensor:
    """`torch.nn.functional.linear` for a `weight` that `codes` and `scales` stand for."""
    x = autocast_input(x)
    # An autograd.Function costs more than a small product, so use it only when it is needed.
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or getattr(bias, "requires_grad", False)
    ):
        return _Int8Linear.apply(
            x, weight if weight.requires_grad else None, bias, codes, scales, threshold
        )
    if shortcuts is None:
        return ops.int8_linear(x, codes, scales, bias, threshold)
    fixed = (codes, scales) if bias is None else (codes, scales, bias)
    settings = threshold, len(fixed)
    if (out := shortcuts.repeat(x, bias, fixed, settings)) is not None:
        return out
    return shortcuts.call(ops.int8_linear, (x, codes, scales, bias, threshold), fixed, settings)


class MatMul8bitLt(torch.autograd.Function):
    """`matmul` as `apply(A, B, out, bias, state)`, or the older `apply(A, B, out, state)`."""

    @staticmethod
    def forward(
        ctx: Any,
        A: Tensor,
        B: Tensor,
        out: Tensor | None = None,
        bias: Tensor | MatmulLtState | None = None,
        state: MatmulLtState | None = None,
    ) -> Tensor:
        if isinstance(bias, MatmulLtState):
            bias, state = None, bias
        state = state or MatmulLtState()
        codes, scales = state.quantized(B)
        _save(ctx, A, B, bias, codes, scales)
        if out is not None:
            ctx.mark_dirty(out)
        return ops.int8_linear(A, codes, scales, bias, state.threshold, out=(out,))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        grad_input, grad_weight, grad_bias = _backward(ctx, grad, needed[0], any(needed[3:4]))
        return (grad_input, grad_weight, None, grad_bias, None)[: len(needed)]


class MatMul8bitFp(MatMul8bitLt):
    """Like `MatMul8bitLt`, but only the weight is quantized: the product is in floating point."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        A: Tensor,
        B: Tensor,
        out: Tensor | None = None,
        bias: Tensor | None = None,
        state: MatmulLtState | None = None,
    ) -> Tensor:
        codes, scales = (state or MatmulLtState()).quantized(B)
        _save(ctx, A, B, bias, codes, scales)
        weight = dequantize_rows(codes, scales, A.dtype)
        result = torch.nn.functional.linear(A, weight, None if bias is None else bias.to(A.dtype))
        if out is None:
            return result
        ctx.mark_dirty(out)
        return out.copy_(result)


def matmul(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    state: MatmulLtState | None = None,
    threshold: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """Return `A @ B.T + bias` by LLM.int8, with gradients for all three.

    Args:
        A: [..., K] in float32, float16 or bfloat16.
        B: [N, K], in floating point, or int8 with its row scales in `state.SCB`.
        state: keeps the quantized weight between calls.
        threshold: if not 0, it replaces the state's.

    Returns:
        [..., N] in the dtype of `A`, or in autocast's.
    """
    for name, tensor in (("A", A), ("B", B)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    state = state or MatmulLtState()
    if threshold != 0:
        check_threshold(threshold)
        state.threshold = threshold
    if out is not None:
        return MatMul8bitLt.apply(autocast_input(A), B, out, bias, state)
    return linear_int8(A, B, *state.quantized(B), bias, state.threshold)
