"""LLM.int8: the product with a row-wise int8 weight, frozen or trained."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.autograd.autocast import autocast_input
from nybble.autograd.linear import gradients, linear, save
from nybble.formats.weights.int8 import Int8, with_scales
from nybble.ops.int8 import check_threshold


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

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MatmulLtState):
            return NotImplemented
        names = (field.name for field in dataclasses.fields(MatmulLtState))
        return all(_same(getattr(self, name), getattr(other, name)) for name in names)

    __hash__ = object.__hash__  # as a tensor's, since the fields change

    def reset_grads(self) -> None:
        """Forget the quantized weight."""
        self.CB = self.SCB = None

    def quantized(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes and scales that stand for `weight`."""
        codes, scales = self.CB, self.SCB
        if weight.dtype == torch.int8:
            if scales is None:
                raise ValueError("an int8 weight needs its row scales in state.SCB")
            # Programs pass a frozen weight either way round, so only the state knows its shape.
            return weight if self.has_fp16_weights or codes is None else codes, scales
        # No cache would be safe: fused optimizers and `.data` change a weight unnoticed.
        if self.has_fp16_weights or codes is None or scales is None:
            if torch.compiler.is_compiling():
                return ops.int8_quantize_rows(weight, 0.0)[:2]
            with torch.inference_mode(False):  # what is kept may later be saved for a backward pass
                codes, scales, _ = ops.int8_quantize_rows(weight, 0.0)
            self.CB, self.SCB = codes, scales
        return codes, scales


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first, second)
    return isinstance(first, Tensor) == isinstance(second, Tensor) and first == second


def linear_int8(x: Tensor, weight: Tensor, state: MatmulLtState, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` for a `weight` that is in int8, or that `state` quantizes."""
    packed = with_scales(*state.quantized(weight), Int8.of(state.threshold, True))
    return linear(x, packed, bias, floats=weight if weight.is_floating_point() else None)


def _forward(
    ctx: Any, A: Tensor, B: Tensor, out: Any, bias: Any, state: Any, rounds_input: bool
) -> Tensor:
    state = state or MatmulLtState()
    codes, scales = state.quantized(B)
    weight = with_scales(codes, scales, Int8.of(state.threshold, rounds_input))
    save(ctx, A, bias, B if B.requires_grad else None, weight, True)
    if out is not None:
        ctx.mark_dirty(out)
    return ops.linear(A, weight, bias, True, out=(out,))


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
        return _forward(ctx, A, B, out, bias, state, rounds_input=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        grad_A, grad_bias, grad_B = gradients(ctx, grad, needed[0], any(needed[3:4]), needed[1])
        return (grad_A, grad_B, None, grad_bias, None)[: len(needed)]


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
        return _forward(ctx, A, B, out, bias, state, rounds_input=False)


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
        B: [N, K], in floating point, or int8 with its row scales in `state.SCB`. Without
            `has_fp16_weights`, `state.CB` is used in its place, if it is set.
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
    return linear_int8(A, B, state, bias)
