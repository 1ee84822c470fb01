"""Row-wise int8: choosing and launching the kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nybble.backends import ANY_BATCH, Repeat
from nybble.backends.triton import int8_kernels, split_sum
from nybble.backends.triton.hopper import early_launch
from nybble.backends.triton.int8_tiles import Tile, choose_tile
from nybble.backends.triton.launch import Launch, Target, float_operands, target_of
from nybble.backends.triton.padding import ROW_MULTIPLE, padded_rows
from nybble.backends.triton.replay import allocating, replayed, scratch
from nybble.formats.layouts import round_up
from nybble.formats.scales import block_count

_MAX_MATRICES = 65535  # the grid's limit
_WEIGHT_ROWS = 256  # for one program that gathers
_MIN_PADDED = 256  # shorter rows are read as they are


def _chunk(columns: int, most: int) -> int:
    return min(max(1 << (columns - 1).bit_length(), 512), most)


@functools.cache
def _quantize_launch(target: Target, chunk: int) -> Launch:
    options = {"num_warps": min(chunk // 512, 16), "enable_fp_fusion": False} | early_launch(target)
    return Launch(int8_kernels.quantize_rows, options, CHUNK=chunk, OVERLAP=target.is_hopper)


@functools.cache
def _gather_launch(target: Target, chunk: int, input_rows: int) -> Launch:
    return Launch(
        int8_kernels.gather_outliers,
        {"num_warps": 8} | early_launch(target),
        CHUNK=chunk,
        INPUT_ROWS=input_rows,
        WEIGHT_ROWS=_WEIGHT_ROWS,
        OVERLAP=target.is_hopper,
    )


@functools.cache
def _matmul_launch(
    target: Target, tile: Tile, splits: int, outlier_dtype: torch.dtype | None
) -> Launch:
    overlap = target.is_hopper and outlier_dtype is not None
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return Launch(
        int8_kernels.matmul,
        options | early_launch(target) if overlap else options,
        TILE_M=tile.batch,
        TILE_N=tile.rows,
        STEP=tile.step,
        FLOAT_STEP=tile.float_step,
        SPLITS=splits,
        PTX=target.has_ptx,
        OVERLAP=overlap,
        **float_operands(target, outlier_dtype or torch.float32),
    )


@replayed
def _quantize(
    target: Target,
    values: Tensor,
    threshold: float,
    codes: Tensor,
    absmax: Tensor,
    marks: Tensor | None,
    stamp: int,
) -> None:
    columns = values.shape[-1]
    launch = _quantize_launch(target, _chunk(columns, 16384))
    launch((absmax.numel(), 1, 1), values, codes, absmax, marks, columns, float(threshold), stamp)


def int8_quantize_rows(
    values: Tensor, threshold: float, codes: Tensor, absmax: Tensor, outlier_columns: Tensor
) -> None:
    outlier_columns.zero_()
    marks = outlier_columns.view(torch.int8) if threshold > 0 else None
    _quantize(target_of(values.device), values, threshold, codes, absmax, marks, 1)


def _aligned(inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    if weight.shape[-1] % ROW_MULTIPLE and weight.shape[-1] > _MIN_PADDED:
        return padded_rows(inputs), padded_rows(weight)
    return inputs, weight


def _descriptors(tile: Tile, codes: Tensor, weight: Tensor) -> tuple[object, object]:
    """Return descriptors of two single matrices, if the tile wants them and they can be had."""
    columns = weight.shape[-1]
    if (
        not tile.uses_descriptors
        or not columns
        or (columns | codes.data_ptr() | weight.data_ptr()) % 16
    ):
        return None, None
    return (
        TensorDescriptor(codes, [codes.shape[-2], columns], [columns, 1], [tile.batch, tile.step]),
        TensorDescriptor(weight, [weight.shape[-2], columns], [columns, 1], [tile.rows, tile.step]),
    )


@replayed
def tiled_matmul(tile: Tile, splits: int, a: Tensor, b: Tensor, out: Tensor) -> None:
    """Run one tile shape on [G, M, K] and [G, N, K]. Only a single matrix may be split."""
    a, b = _aligned(a, b)
    (matrices, batch, columns), rows = a.shape, b.shape[1]
    tiles = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    workspace = split_sum.workspace(tiles, splits, tile.batch * tile.rows, a.device)
    launch = _matmul_launch(target_of(a.device), tile, splits, None)
    sizes = batch, rows, columns, 0, split_sum.STAMP
    descriptors = _descriptors(tile, a, b) if matrices == 1 else (None, None)
    launch((tiles, splits, matrices), a, b, *descriptors, out, workspace, *[None] * 7, *sizes)


def int8_matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    if b.dim() == 2:
        a, b = a.view(1, math.prod(a.shape[:-1]), a.shape[-1]), b.unsqueeze(0)
    (matrices, batch, columns), rows = a.shape, b.shape[1]
    tile, splits = choose_tile(target_of(a.device), torch.int8, batch, rows, columns)
    for parts in zip(
        *(item.split(_MAX_MATRICES) for item in (a, b, out.view(matrices, -1))), strict=True
    ):
        tiled_matmul(tile, splits if matrices == 1 else 1, *parts)


@replayed
def tiled_linear(
    tile: Tile,
    splits: int,
    x: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    bias: Tensor | None,
    threshold: float,
    out: Tensor,
) -> None:
    """Run one tile shape."""
    x, weight = _aligned(x, weight)
    (rows, columns), device = weight.shape, x.device
    batch, target, has_outliers = out.numel() // rows, target_of(device), threshold > 0
    tiles = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    room = columns // 256 * 16  # gathering more costs as much as a pass over the whole weight
    workspace = split_sum.workspace(tiles, splits, tile.batch * tile.rows, device)
    # Whole tiles, because a descriptor is slow to fill in missing rows. Their sums are not stored.
    codes = scratch((round_up(batch, tile.batch), columns), torch.int8, device)
    absmax = scratch(batch, torch.float32, device)
    marks = scratch(columns, torch.int64, device) if has_outliers else None
    _quantize(target, x, threshold, codes, absmax, marks, split_sum.STAMP)

    outliers: tuple[Tensor | None, ...] = (None, None, None)
    sizes = batch, rows, columns, room, split_sum.STAMP
    if has_outliers:
        indices = scratch(columns + 1, torch.int32, device)
        rest = scratch(batch * columns, x.dtype, device)
        outliers = indices, rest, scratch(rows * room, torch.int8, device)
        # Each program keeps the product off its multiprocessor, so there must not be too many.
        input_rows = 16 if batch <= 1024 else 64
        programs = block_count(batch, input_rows) + block_count(rows, _WEIGHT_ROWS)
        gather = _gather_launch(target, _chunk(columns, 4096), input_rows)
        gather((programs, 1, 1), x, codes, absmax, marks, weight, *outliers, *sizes)
    launch = _matmul_launch(target, tile, splits, x.dtype if has_outliers else None)
    operands = codes, weight, *_descriptors(tile, codes, weight)
    scaling = absmax, row_scales, bias
    launch((tiles, splits, 1), *operands, out, workspace, *scaling, marks, *outliers, *sizes)


def int8_linear(
    x: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    bias: Tensor | None,
    threshold: float,
    out: Tensor,
) -> None:
    rows, columns = weight.shape
    choice = choose_tile(target_of(x.device), x.dtype, out.numel() // rows, rows, columns)
    tiled_linear(*choice, x, weight, row_scales, bias, threshold, out)


def _bind(x: Tensor, weight: Tensor, *rest: Any) -> Repeat | None:
    """See `ops/shortcuts.py`."""
    out, (rows, columns) = rest[-1], weight.shape
    if (batch := out.numel() // rows) > ANY_BATCH:
        return None
    choice = choose_tile(target_of(x.device), x.dtype, batch, rows, columns)
    launch = vars(tiled_linear)["bind"](*choice, x, weight, *rest)
    return launch and allocating(launch, out)


vars(int8_linear)["bind"] = _bind
KERNELS = (int8_quantize_rows, int8_matmul, int8_linear)
