"""8-bit quantization with one scale for the whole tensor, or none."""

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.tables import code_for
from nybble.ops.checks import check_float


def quantize_no_absmax(A: Tensor, code: Tensor, out: Tensor | None = None) -> Tensor:
    """Return the uint8 index of the entry of the 256-entry `code` nearest to each value of `A`."""
    return ops.quantize_unscaled(A, code_for(code, A), out=(out,))


def dequantize_no_absmax(A: Tensor, code: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `code[A]` in float32, for uint8 `A` of any shape and `code` [256]."""
    return ops.dequantize_unscaled(A, code_for(code, A), out=(out,))


def quantize(
    A: Tensor, code: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Quantize `A` against its largest magnitude; returns uint8 codes and `(absmax, code)`.

    `A` is a float tensor of any shape, which the codes keep. `absmax` is a float32 scalar, and
    `code` float32 [256], the dynamic map by default.
    """
    code = code_for(code, A)
    check_float("A", A.dtype)
    values = A.detach().float()
    absmax = values.abs().max() if values.numel() else values.sum()
    scaled = values / torch.where(absmax == 0, 1.0, absmax)
    return ops.quantize_unscaled(scaled, code, out=(out,)), (absmax, code)


def dequantize(
    A: Tensor,
    state: tuple[Tensor, Tensor] | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Undo `quantize`, given its `state`, or `absmax` and, if it is not the default, `code`.

    `A` is uint8 of any shape, and the result float32 of the same.
    """
    absmax, code = (absmax, code) if state is None else state
    if absmax is None:
        raise ValueError("dequantize needs either state or absmax")
    if torch.as_tensor(absmax).numel() != 1:
        raise ValueError(f"absmax must be one value, got shape {tuple(absmax.shape)}")
    return ops.dequantize_unscaled(A, code_for(code, A) * absmax, out=(out,))
