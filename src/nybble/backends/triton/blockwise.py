"""Blockwise 8-bit quantization: value = code[byte] * scale of its block."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.centered import LARGEST_SUM, center_and_quantize, has_float64
from nybble.backends.triton import byte_codes
from nybble.backends.triton.blocks import (
    load_normalized,
    load_scales,
    shift_of,
    store_rounded,
)
from nybble.backends.triton.byte_codes import (
    cell_shift,
    encode_by_cells,
    encode_nearest,
    encode_stochastic,
    fill_tables,
    gather,
)
from nybble.backends.triton.launch import Launch, Target, target_of
from nybble.backends.triton.replay import replayed, scratch
from nybble.formats.scales import Scales, block_count

# Values and warps for one program, measured on an H100.
QUANTIZE_TILE = (4096, 4)
CENTERED_TILE = (1024, 4)  # scales are too few to fill the GPU in larger tiles
DEQUANTIZE_TILE = (4096, 4)
_REGISTERS = 64
# Below this many values, building the table of cells takes longer than it saves.
MIN_COUNT_FOR_CELLS = 1 << 19
_SUMMED_AT_ONCE = tl.constexpr(8192)
_PARTS, _LARGEST_SUM = tl.constexpr(byte_codes.TABLE_PROGRAMS), tl.constexpr(LARGEST_SUM)


@triton.jit
def _sum_and_fill_tables(
    values: tl.tensor,
    code: tl.tensor,
    sums: tl.tensor,
    sorted_code: tl.tensor,
    cells: tl.tensor,
    count: tl.tensor,
    CELLS: tl.constexpr,
) -> None:
    """Two short jobs that take as long as one when they share a launch."""
    if tl.program_id(1) == 0:
        fill_tables(code, sorted_code, cells, CELLS)
    else:
        total, index = tl.zeros([], tl.float64), tl.arange(0, _SUMMED_AT_ONCE)
        start = tl.program_id(0).to(tl.int64) * _SUMMED_AT_ONCE
        for first in range(start, count, _PARTS * _SUMMED_AT_ONCE):
            loaded = tl.load(values + first + index, mask=first + index < count, other=0)
            total += tl.sum(loaded.to(tl.float64))
        tl.store(sums + tl.program_id(0), total)


_SUM_AND_FILL_TABLES = Launch(
    _sum_and_fill_tables, {"num_warps": 8}, CELLS=byte_codes.CELLS_PER_PROGRAM
)


@triton.jit
def _mean(sums: tl.tensor, count: tl.tensor) -> tl.tensor:
    parts = tl.arange(0, _PARTS)
    total = tl.sum(tl.load(sums + parts, mask=parts * _SUMMED_AT_ONCE < count, other=0))
    mean = total * (1.0 / tl.cast(count, tl.float64))
    return tl.where(tl.abs(total) <= _LARGEST_SUM, mean.to(tl.float32), 0.0)


@triton.jit
def _quantize(
    values: tl.tensor,
    sorted_code: tl.tensor,
    cells: tl.tensor,
    noise: tl.tensor,
    sums: tl.tensor,
    codes: tl.tensor,
    absmax: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    noise_count: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCKSIZE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    index = tl.arange(0, BLOCKS)[:, None] * BLOCKSIZE + tl.arange(0, BLOCKSIZE)[None, :]
    mean = None
    if sums is not None:
        mean = _mean(sums, count)
        tl.store(offset, mean, mask=tl.program_id(0) == 0)
    needs_search = True
    if cells is not None:
        shift = cell_shift(sorted_code)
        scaled, first, inside = load_normalized(values, mean, absmax, count, BLOCKS, BLOCKSIZE)
        encoded, words = encode_by_cells(scaled, shift, cells, PTX)
        tl.store(codes + first + index, encoded.to(tl.uint8), mask=index < inside)
        needs_search = tl.reduce_or(words.ravel(), 0) & 1 != 0
    if needs_search:
        # Loading them again leaves the usual path its registers.
        scaled, first, inside = load_normalized(values, mean, absmax, count, BLOCKS, BLOCKSIZE)
        if noise is None:
            encoded = encode_nearest(scaled, sorted_code, PTX)
        else:
            draws = tl.load(noise + (first + index) % noise_count)
            encoded = encode_stochastic(scaled, draws, sorted_code, PTX)
        tl.store(codes + first + index, encoded.to(tl.uint8), mask=index < inside)


@functools.cache
def _quantize_launch(
    target: Target, tile: tuple[int, int], blocksize: int, use_cells: bool
) -> Launch:
    values, warps = tile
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
    launch = _quantize_launch(target_of(values.device), QUANTIZE_TILE, blocksize, use_cells)
    programs = block_count(absmax.numel(), launch.constants["BLOCKS"])
    noise_count = 0 if noise is None else noise.numel()
    launch((programs, 1, 1), values, *tables, noise, None, codes, absmax, None, count, noise_count)


@replayed
def fused_centered(
    values: Tensor, code: Tensor, blocksize: int, codes: Tensor, absmax: Tensor, offset: Tensor
) -> None:
    count = values.numel()
    use_cells = count >= MIN_COUNT_FOR_CELLS
    tables = byte_codes.empty_tables(values.device, use_cells)
    sums = scratch(_PARTS.value, torch.float64, values.device)
    parts = _PARTS.value
    if not use_cells:
        parts = min(parts, block_count(count, _SUMMED_AT_ONCE.value))
    _SUM_AND_FILL_TABLES((parts, 2, 1), values, code, sums, *tables, count)
    launch = _quantize_launch(target_of(values.device), CENTERED_TILE, blocksize, use_cells)
    programs = block_count(absmax.numel(), launch.constants["BLOCKS"])
    launch((programs, 1, 1), values, *tables, None, sums, codes, absmax, offset, count, 0)


def quantize_centered(values: Tensor, code: Tensor, blocksize: int, *results: Tensor) -> None:
    if has_float64(values.device):
        fused_centered(values, code, blocksize, *results)
    else:
        center_and_quantize(quantize_blockwise, values, code, blocksize, *results)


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


KERNELS = (quantize_blockwise, quantize_centered, dequantize_blockwise)
