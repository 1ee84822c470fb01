"""Blockwise 8-bit quantization: value = code[byte] * scale of its block."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.blockwise import byte_codes
from nybble.backends.gpu.blockwise.blocks import (
    load_normalized,
    load_scales,
    shift_of,
    store_rounded,
)
from nybble.backends.gpu.blockwise.byte_codes import (
    cell_shift,
    encode_by_cells,
    encode_nearest,
    encode_stochastic,
    gather,
)
from nybble.backends.gpu.runtime.launch import Launch, Target, target_of
from nybble.backends.gpu.runtime.replay import replayed
from nybble.formats.scales import Scales, block_count

# Values and warps for one program, measured on an H100.
QUANTIZE_TILE = (4096, 4)
DEQUANTIZE_TILE = (4096, 4)
_REGISTERS = 64
# Below this many values, building the table of cells takes longer than it saves.
MIN_COUNT_FOR_CELLS = 1 << 19


@triton.jit
def _quantize(
    values: tl.tensor,
    sorted_code: tl.tensor,
    cells: tl.tensor,
    noise: tl.tensor,
    codes: tl.tensor,
    absmax: tl.tensor,
    count: tl.tensor,
    noise_count: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCKSIZE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    index = tl.arange(0, BLOCKS)[:, None] * BLOCKSIZE + tl.arange(0, BLOCKSIZE)[None, :]
    needs_search = True
    if cells is not None:
        shift = cell_shift(sorted_code)
        scaled, first, inside = load_normalized(values, absmax, count, BLOCKS, BLOCKSIZE)
        encoded, words = encode_by_cells(scaled, shift, cells, PTX)
        tl.store(codes + first + index, encoded.to(tl.uint8), mask=index < inside)
        needs_search = tl.reduce_or(words.ravel(), 0) & 1 != 0
    if needs_search:
        # Loading them again leaves the usual path its registers.
        scaled, first, inside = load_normalized(values, absmax, count, BLOCKS, BLOCKSIZE)
        if noise is None:
            encoded = encode_nearest(scaled, sorted_code, PTX)
        else:
            draws = tl.load(noise + (first + index) % noise_count)
            encoded = encode_stochastic(scaled, draws, sorted_code, PTX)
        tl.store(codes + first + index, encoded.to(tl.uint8), mask=index < inside)


@functools.cache
def _quantize_launch(target: Target, blocksize: int, use_cells: bool) -> Launch:
    values, warps = QUANTIZE_TILE
    # The search, which is then rare, would take so many registers that few programs fit.
    limit = {"maxnreg": _REGISTERS} if use_cells and target.has_ptx else {}
    return Launch(
        _quantize,
        {"num_warps": warps, "enable_fp_fusion": False} | limit,
        BLOCKS=block_count(values, blocksize),
        BLOCKSIZE=blocksize,
        PTX=target.has_ptx,
    )


@replayed
def quantize_blockwise(
    values: Tensor,
    code: Tensor,
    blocksize: int,
    noise: Tensor | None,
    codes: Tensor,
    absmax: Tensor,
) -> None:
    count = values.numel()
    use_cells = noise is None and count >= MIN_COUNT_FOR_CELLS
    tables = byte_codes.build_tables(code, use_cells)
    launch = _quantize_launch(target_of(values.device), blocksize, use_cells)
    programs = block_count(absmax.numel(), launch.constants["BLOCKS"])
    noise_count = 0 if noise is None else noise.numel()
    launch((programs, 1, 1), values, *tables, noise, codes, absmax, count, noise_count)


@triton.jit
def _dequantize(
    codes: tl.tensor,
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    code: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK_SHIFT: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
    VALUES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    # A row of eight values is one thread's, so that a warp's stores are contiguous.
    first = tl.program_id(0).to(tl.int64) * VALUES
    inside = tl.minimum(count - first, VALUES).to(tl.int32)
    rows = 8 * tl.arange(0, VALUES // 8)[:, None]
    index = rows + tl.arange(0, 8)[None, :]
    stored = tl.load(codes + first + index, mask=index < inside, other=0)
    blocks = (first + rows) >> BLOCK_SHIFT
    scales = load_scales(
        absmax, nested_absmax, nested_code, nested_offset, blocks, rows < inside, GROUP_SHIFT
    )
    values = gather(code, stored.to(tl.int32), PTX) * scales
    store_rounded(out + first + index, values, index < inside)


@functools.cache
def _dequantize_launch(target: Target, blocksize: int, nested_blocksize: int) -> Launch:
    values, warps = DEQUANTIZE_TILE
    return Launch(
        _dequantize,
        # Nested scales must round as the reference's do.
        {"num_warps": warps, "enable_fp_fusion": False},
        VALUES=values,
        PTX=target.has_ptx,
        BLOCK_SHIFT=shift_of(blocksize),
        GROUP_SHIFT=shift_of(nested_blocksize),
    )


@replayed
def dequantize_blockwise(
    codes: Tensor, scales: Scales, code: Tensor, dtype: torch.dtype, out: Tensor
) -> None:
    launch = _dequantize_launch(target_of(out.device), scales.blocksize, scales.nested_blocksize)
    programs = block_count(out.numel(), launch.constants["VALUES"])
    launch((programs, 1, 1), codes, *scales.tensors(), code, out, out.numel())


KERNELS = (quantize_blockwise, dequantize_blockwise)
