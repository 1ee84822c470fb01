"""Blockwise 8-bit quantization."""

import random

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.quant_state import QuantState
from nybble.formats.state_lists import AnyState, blockwise_state
from nybble.formats.tables import code_for, shared_table

_MIN_RAND = 1024


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
    *,
    rand: Tensor | None = None,
) -> tuple[Tensor, QuantState]:
    """Quantize each block of `blocksize` values to 8 bits against its largest magnitude.

    Args:
        A: float32, float16 or bfloat16, of any shape.
        code: 256 values within [-1, 1]; the signed dynamic map by default.
        absmax, out: optional buffers for the float32 scales and the uint8 codes.
        blocksize: a power of two from 32 to 4096.
        nested: also quantize the scales, in blocks of the same size.
        rand: 1024 or more uniforms in [0, 1). Rounding is then stochastic and unbiased; Python's
            `random` picks where in `rand` it starts.

    Returns:
        uint8 codes shaped like `A`, and the state that decodes them.
    """
    code = code_for(code, A)
    codes, absmax = ops.quantize_blockwise(A, code, blocksize, _noise(rand), out=(out, absmax))
    state = QuantState(absmax, code=code, blocksize=blocksize, dtype=A.dtype)
    return codes, nest_scales(state, blocksize) if nested else state


def dequantize_blockwise(
    A: Tensor,
    quant_state: AnyState | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    """Decode the uint8 codes `A` into a tensor of the same shape and of the state's dtype.

    Without a state, give `absmax` and, where they are not the defaults, `code` and `blocksize`;
    the result is then float32, or of the dtype of `out`. The state knows whether it is `nested`.
    """
    if quant_state is not None:
        state = blockwise_state(quant_state, blocksize)
    elif absmax is not None:
        state = QuantState(absmax, code=code, blocksize=blocksize)
    else:
        raise ValueError("dequantize_blockwise needs either quant_state or absmax")
    dtype = state.dtype or (torch.float32 if out is None else out.dtype)
    code = shared_table("dynamic", A) if state.code is None else state.code
    if code.is_cpu or code.dtype != torch.float32:  # the `create_*` functions return CPU tensors
        code = code.to(A.device, torch.float32)
    return ops.dequantize_blockwise(A, state.scales(), code, dtype, out=(out,))


def nest_scales(state: QuantState, blocksize: int) -> QuantState:
    """Return `state` with its scales, less their mean, quantized to 8 bits."""
    table = shared_table("dynamic", state.absmax)
    code, codes, absmax, offset = ops.quantize_centered(state.absmax, table, blocksize)
    inner = QuantState(absmax, code=code, blocksize=blocksize, dtype=torch.float32)
    return QuantState(
        codes,
        state.shape,
        state.code,
        state.blocksize,
        state.quant_type,
        state.dtype,
        offset,
        inner,
    )


def _noise(rand: Tensor | None) -> Tensor | None:
    if rand is None:
        return None
    if rand.numel() < _MIN_RAND or not rand.is_floating_point():
        raise ValueError(
            f"rand must hold at least {_MIN_RAND} floats, got {rand.numel()} of {rand.dtype}"
        )
    return rand.detach().float().flatten().roll(-random.randrange(rand.numel()))
