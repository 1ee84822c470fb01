"""Copies of matrices of odd sizes, padded with zeros so that every row is aligned.

A product reads rows that are not aligned one value at a time, and once for each tile of the batch.
That takes many times as long as a copy does.
"""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.blockwise.blocks import load_scales, shift_of, store_rounded
from nybble.backends.gpu.four_bit.nibbles import byte_decoder, decode_bytes
from nybble.backends.gpu.runtime.launch import Launch, Target, target_of
from nybble.backends.gpu.runtime.replay import replayed, scratch
from nybble.formats.layouts import round_up
from nybble.formats.scales import Scales, block_count

ROW_MULTIPLE = 16  # of which Triton takes note when it compiles
_TILE = {"ROWS": 4, "COLUMNS": 1024}


@triton.jit(do_not_specialize=["N"])
def _pad(
    values: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    padded_K: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    for first in range(0, padded_K, COLUMNS):
        k = first + tl.arange(0, COLUMNS)[None, :]
        loaded = tl.load(values + n * K + k, mask=(n < N) & (k < K), other=0)
        tl.store(out + n * padded_K + k, loaded, mask=(n < N) & (k < padded_K))


_PAD = Launch(_pad, {"num_warps": 4}, **_TILE)


def padded_rows(values: Tensor) -> Tensor:
    """Return a copy in scratch memory, whose last dimension is a multiple of `ROW_MULTIPLE`."""
    *leading, columns = values.shape
    out = scratch((*leading, round_up(columns, ROW_MULTIPLE)), values.dtype, values.device)
    rows = math.prod(leading)
    _PAD((block_count(rows, _TILE["ROWS"]), 1, 1), values, out, rows, columns, out.shape[-1])
    return out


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


@functools.cache
def _dequantize_launch(
    target: Target, quant_type: str, blocksize: int, nested_blocksize: int
) -> Launch:
    return Launch(
        _dequantize_rows,
        # Nested scales must round as the reference's do.
        {"num_warps": 4, "enable_fp_fusion": False},
        DECODER=byte_decoder(quant_type, torch.float32, target.has_ptx),
        BLOCK_SHIFT=shift_of(blocksize),
        GROUP_SHIFT=shift_of(nested_blocksize),
        COLUMNS=_TILE["COLUMNS"],
    )


@replayed
def dequantize_padded(
    packed: Tensor, scales: Scales, quant_type: str, shape: Sequence[int], out: Tensor
) -> None:
    """Fill `out` with a 4-bit matrix and zeros. Its rows are a multiple of `ROW_MULTIPLE` long."""
    block_sizes = scales.blocksize, scales.nested_blocksize
    launch = _dequantize_launch(target_of(out.device), quant_type, *block_sizes)
    launch((len(out), 1, 1), packed, *scales.tensors(), out, *shape, out.shape[1])
