"""Decoding a matrix of odd sizes into one that is padded with zeros, for the vendor's product."""

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import decoding_settings, load_scales, store_rounded
from nybble.backends.gpu.four_bit.nibbles import byte_decoder, decode_bytes
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight


@triton.jit
def _dequantize_rows(
    packed: tl.tensor,
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    padded_K: tl.tensor,
    DECODER: tl.constexpr,
    BLOCK_SHIFT: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program a row. A thread's eight values may begin within a byte, and span two blocks."""
    n = tl.program_id(0).to(tl.int64)
    start, length = n * K, tl.where(n < N, K, 0)
    shift = (start & 1).to(tl.int32)
    first_block = start >> BLOCK_SHIFT
    lead = (start - (first_block << BLOCK_SHIFT)).to(tl.int32)  # that block's values in other rows
    for first in range(0, padded_K, COLUMNS):
        eights = first + 8 * tl.arange(0, COLUMNS // 8)[:, None]
        even, k = eights + 2 * tl.arange(0, 4)[None, :], eights + tl.arange(0, 8)[None, :]
        stored = packed + (start >> 1) + even // 2
        pairs = tl.load(stored, mask=even < length, other=0)
        if shift == 1:
            pairs = (pairs << 4) | (tl.load(stored + 1, mask=even + 1 < length, other=0) >> 4)

        block = (lead + eights) >> BLOCK_SHIFT
        border, block = ((block + 1) << BLOCK_SHIFT) - lead, first_block + block
        early = load_scales(
            absmax, nested_absmax, nested_code, nested_offset, block, eights < length, GROUP_SHIFT
        )
        is_cut = border < tl.minimum(eights + 8, length)
        late = load_scales(
            absmax, nested_absmax, nested_code, nested_offset, block + 1, is_cut, GROUP_SHIFT
        )
        scales = tl.where(k < border, early, late)
        values = decode_bytes(pairs, DECODER, tl.float32).reshape(COLUMNS // 8, 8) * scales
        store_rounded(out + n * padded_K + k, tl.where(k < length, values, 0.0), eights < padded_K)


def dequantize_padded(plan: Plan, weight: PackedWeight, out: Operand) -> None:
    """Fill `out` with a 4-bit matrix and zeros. Its rows are a multiple of `ROW_MULTIPLE` long."""
    scales = Scales.of(weight)
    step = launch(
        plan,
        _dequantize_rows,
        out.shape[0],
        *(weight.codes, *scales.tensors(), out, *weight.shape, out.shape[1]),
        DECODER=byte_decoder(weight.format.name, torch.float32, target_of(plan.device).has_ptx),
        COLUMNS=1024,
        **decoding_settings(scales),
    )
    plan.main.append(step)
