"""NF4 and FP4 tensors."""

from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.four_bit import (
    DEFAULT_BLOCKSIZE,
    NESTED_BLOCKSIZE,
    as_storage,
    check_storage_dtype,
)
from nybble.formats.quant_state import QuantState
from nybble.formats.scales import Scales
from nybble.formats.state_lists import AnyState, four_bit_state
from nybble.formats.tables import table_on
from nybble.formats.weights.four_bit import with_state
from nybble.functional.blockwise import nest_scales


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """Quantize each block of `blocksize` values to 4 bits against its largest magnitude.

    Args:
        A: float32, float16 or bfloat16, of any shape. Blocks may span rows.
        absmax, out: optional buffers for the float32 scales and the packed codes.
        blocksize: a power of two from 32 to 4096; 64 by default.
        compress_statistics: also quantize the scales, to 8 bits.
        quant_type: "nf4" or "fp4".
        quant_storage: the dtype that the packed bytes are viewed as.

    Returns:
        The packed codes, a column of `quant_storage`, and the state that decodes them.
    """
    check_storage_dtype(quant_storage)
    blocksize = DEFAULT_BLOCKSIZE if blocksize is None else blocksize
    if quant_storage == torch.uint8 and out is not None:
        stored, absmax = ops.quantize_4bit(A, quant_type, blocksize, out=(out, absmax))
    else:
        packed, absmax = ops.quantize_4bit(A, quant_type, blocksize, out=(None, absmax))
        stored = as_storage(packed, quant_storage)
        if out is not None:
            stored = _copy_storage(stored, out)
    state = QuantState(absmax, A.shape, table_on(quant_type, A), blocksize, quant_type, A.dtype)
    return stored, nest_scales(state, NESTED_BLOCKSIZE) if compress_statistics else state


def _copy_storage(stored: Tensor, out: Tensor) -> Tensor:
    if (out.dtype, out.numel(), out.device) != (stored.dtype, stored.numel(), stored.device):
        raise ValueError(
            f"out must hold {stored.numel()} of {stored.dtype} on {stored.device}, "
            f"got {out.numel()} of {out.dtype} on {out.device}"
        )
    return out.copy_(stored.view(out.shape))


def dequantize_4bit(
    A: Tensor,
    quant_state: AnyState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Tensor:
    """Decode the packed codes `A` into a tensor of the state's shape and dtype.

    Without a state, give `absmax` and `out`, whose shape and dtype are then used. A matrix whose
    codes are passed as `A.t()` comes back transposed.
    """
    if quant_state is not None:
        state = four_bit_state(quant_state)
    elif absmax is not None and out is not None:
        blocksize = DEFAULT_BLOCKSIZE if blocksize is None else blocksize
        state = QuantState(absmax, out.shape, None, blocksize, quant_type, out.dtype)
    else:
        raise ValueError("dequantize_4bit needs either quant_state, or both absmax and out")
    dtype = state.dtype or torch.float32
    values = ops.dequantize(with_state(A, state), dtype, out=(out,))
    is_row = A.dim() == 2 and A.shape[0] == 1 and A.shape[1] != 1
    return values.t() if is_row and values.dim() == 2 else values


def packed_operand(stored: Tensor, state: QuantState) -> tuple[Tensor, Scales, Any, Any]:
    """Return the `packed, scales, quant_type, shape` that the older forms of the ops take."""
    return with_state(stored, state).codes, state.scales(), state.quant_type, state.shape


def gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: AnyState | None = None,
) -> Tensor:
    """Return `A @ W.T` without gradients, for `A` [..., K] and the packed [N, K] weight `B`.

    Any batch size works. The two flags have no effect, as in bitsandbytes.
    """
    if state is None:
        raise ValueError("gemv_4bit needs the state that quantize_4bit returned")
    return ops.linear(A, with_state(B, four_bit_state(state)), None, True, out=(out,))


def quantize_nf4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """`quantize_4bit` with `quant_type="nf4"`."""
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "nf4", quant_storage)


def quantize_fp4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """`quantize_4bit` with `quant_type="fp4"`."""
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "fp4", quant_storage)


def dequantize_nf4(
    A: Tensor,
    quant_state: AnyState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    """`dequantize_4bit` with `quant_type="nf4"`."""
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "nf4")


def dequantize_fp4(
    A: Tensor,
    quant_state: AnyState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    """`dequantize_4bit` with `quant_type="fp4"`."""
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "fp4")
