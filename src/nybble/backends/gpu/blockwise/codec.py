"""Blockwise 8-bit quantization: value = code[byte] * scale of its block."""

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.blockwise import byte_codes
from nybble.backends.gpu.blockwise.blocks import (
    decoding_settings,
    load_normalized,
    load_scales,
    store_rounded,
)
from nybble.backends.gpu.blockwise.byte_codes import (
    cell_shift,
    encode_by_cells,
    encode_nearest,
    encode_stochastic,
    gather,
)
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan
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


def quantize_blockwise(
    plan: Plan,
    values: Operand,
    code: Operand,
    blocksize: int,
    noise: Operand | None,
    codes: Operand,
    absmax: Operand,
) -> None:
    (size, warps), count, target = QUANTIZE_TILE, values.numel(), target_of(plan.device)
    use_cells, blocks = noise is None and count >= MIN_COUNT_FOR_CELLS, block_count(size, blocksize)
    step = launch(
        plan,
        _quantize,
        block_count(absmax.numel(), blocks),
        *(values, *byte_codes.build_tables(plan, code, use_cells), noise, codes, absmax),
        *(count, 0 if noise is None else noise.numel()),
        BLOCKS=blocks,
        BLOCKSIZE=blocksize,
        PTX=target.has_ptx,
        num_warps=warps,
        enable_fp_fusion=False,
        # The search, which is then rare, would take so many registers that few programs fit.
        **({"maxnreg": _REGISTERS} if use_cells and target.is_hopper else {}),
    )
    plan.main.append(step)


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


def dequantize_blockwise(
    plan: Plan, codes: Operand, scales: Scales, code: Operand, dtype: torch.dtype, out: Operand
) -> None:
    (size, warps), count, has_ptx = DEQUANTIZE_TILE, out.numel(), target_of(plan.device).has_ptx
    settings = decoding_settings(scales) | {"VALUES": size, "PTX": has_ptx, "num_warps": warps}
    arguments = codes, *scales.tensors(), code, out, count
    plan.main.append(launch(plan, _dequantize, block_count(count, size), *arguments, **settings))
