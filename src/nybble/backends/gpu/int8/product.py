"""Row-wise int8: choosing and launching the kernels."""

import functools
import importlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends import ANY_BATCH, Repeat
from nybble.backends.gpu.four_bit.padding import ROW_MULTIPLE, padded_rows
from nybble.backends.gpu.int8 import kernels as int8_kernels
from nybble.backends.gpu.int8.tiles import STREAMED, Tile, choose_tile, suits_streaming
from nybble.backends.gpu.runtime import fallback, split_sum
from nybble.backends.gpu.runtime.hopper import early_launch
from nybble.backends.gpu.runtime.launch import Launch, Target, float_operands, target_of
from nybble.backends.gpu.runtime.replay import allocating, replayed, scratch
from nybble.formats.layouts import round_up
from nybble.formats.scales import block_count

_MAX_MATRICES = 65535  # the grid's limit
_MIN_PADDED = 256  # shorter rows are read as they are
_GLUON = "Gluon int8"


class _Outliers(NamedTuple):
    """See `int8_kernels.gather_outliers`."""

    marks: Tensor | None = None
    indices: Tensor | None = None
    rest: Tensor | None = None
    gathered: Tensor | None = None


_NO_OUTLIERS = _Outliers()


def _gluon() -> Any:
    """Gluon is experimental, so a Triton without it must be able to load the rest."""
    return importlib.import_module("nybble.backends.gpu.int8.streamed")


def _chunk(columns: int, most: int) -> int:
    return min(max(1 << (columns - 1).bit_length(), 512), most)


@functools.cache
def _quantize_launch(target: Target, chunk: int) -> Launch:
    options = {"num_warps": min(chunk // 512, 16), "enable_fp_fusion": False} | early_launch(target)
    return Launch(int8_kernels.quantize_rows, options, CHUNK=chunk, OVERLAP=target.is_hopper)


@functools.cache
def _gather_launch(
    target: Target, chunk: int, input_rows: int, weight_rows: int, padding: int
) -> Launch:
    return Launch(
        int8_kernels.gather_outliers,
        {"num_warps": 8} | early_launch(target),
        CHUNK=chunk,
        INPUT_ROWS=input_rows,
        WEIGHT_ROWS=weight_rows,
        PADDING=padding,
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


@functools.cache
def _streamed_launch(target: Target) -> Launch:
    options = {"num_warps": STREAMED.warps} | early_launch(target)
    return Launch(_gluon().streamed_matmul, options, STAGES=STREAMED.stages)


def _multiply(
    tile: Tile,
    splits: int,
    grid_sizes: tuple[int, int],
    codes: Tensor,
    weight: Tensor,
    out: Tensor,
    scaling: tuple[Tensor | None, ...] = (None, None, None),
    outliers: _Outliers = _NO_OUTLIERS,
) -> None:
    """`grid_sizes` are the number of matrices and the batch; `codes` may have more rows."""
    (matrices, batch), (rows, columns) = grid_sizes, weight.shape[-2:]
    target, (marks, indices, rest, gathered) = target_of(out.device), outliers
    tiles = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    sizes = batch, rows, columns, _room(columns)
    if tile == STREAMED:
        describe = _gluon().descriptor_of
        operands = describe(codes, tile.batch), describe(weight, tile.rows)
        floats = describe(rest, tile.batch), describe(gathered, tile.rows)
        grid = min(tiles, target.multiprocessors), 1, 1
        _streamed_launch(target)(grid, *operands, *floats, out, *scaling, marks, indices, *sizes)
        return
    workspace = split_sum.workspace(tiles, splits, tile.batch * tile.rows, out.device)
    launch = _matmul_launch(target, tile, splits, None if rest is None else rest.dtype)
    tensors = codes, weight, out, workspace, *scaling, marks, indices, rest
    launch((tiles, splits, matrices), *tensors, *sizes, split_sum.STAMP)


def _may_stream(x: Tensor, batch: int, weight: Tensor) -> bool:
    return (
        suits_streaming(target_of(x.device), x.dtype, batch, *weight.shape[-2:])
        and weight.data_ptr() % 16 == 0
        and _GLUON not in fallback.unusable
    )


@replayed
def tiled_matmul(tile: Tile, splits: int, a: Tensor, b: Tensor, out: Tensor) -> None:
    """Run one tile shape on [G, M, K] and [G, N, K]. Only one matrix may be split or streamed."""
    _multiply(tile, splits, (len(a), a.shape[1]), *_aligned(a, b), out)


def int8_matmul(a: Tensor, b: Tensor, out: Tensor) -> None:
    if b.dim() == 2:
        a, b = a.view(1, math.prod(a.shape[:-1]), a.shape[-1]), b.unsqueeze(0)
    matrices, batch = a.shape[:2]
    may_stream = matrices == 1 and _may_stream(a, batch, b) and a.data_ptr() % 16 == 0
    if may_stream and fallback.try_gluon(_GLUON, tiled_matmul, STREAMED, 1, a, b, out):
        return
    tile, splits = choose_tile(target_of(a.device), a.dtype, batch, *b.shape[1:])
    for parts in zip(
        *(item.split(_MAX_MATRICES) for item in (a, b, out.view(matrices, -1))), strict=True
    ):
        tiled_matmul(tile, splits if matrices == 1 else 1, *parts)


def _room(columns: int) -> int:
    """Return the most outlier columns that cost less to gather than a pass over the weight."""
    return columns // 256 * 16


def _gather(
    tile: Tile, x: Tensor, codes: Tensor, absmax: Tensor, marks: Tensor, weight: Tensor
) -> _Outliers:
    (rows, columns), batch, device = weight.shape, len(absmax), x.device
    indices = scratch(columns + 1, torch.int32, device)
    rest = scratch((batch, columns), x.dtype, device)
    # Each program keeps the product off its multiprocessor, so there must not be too many.
    input_rows, weight_rows = 16 if batch <= 128 else 32, 1024 if batch <= tile.batch else 512
    programs, gathered, padding = block_count(batch, input_rows), None, int8_kernels.SLOTS.value
    if tile == STREAMED:  # the other kernel picks the weight's columns itself
        gathered, padding = scratch((rows, _room(columns)), torch.int8, device), tile.float_step
        programs += block_count(rows, weight_rows)
    chunk = _chunk(columns, 4096)
    launch = _gather_launch(target_of(device), chunk, input_rows, weight_rows, padding)
    sizes = batch, rows, columns, _room(columns), split_sum.STAMP
    launch((programs, 1, 1), x, codes, absmax, marks, weight, indices, rest, gathered, *sizes)
    return _Outliers(marks, indices, rest, gathered)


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
    batch = out.numel() // rows
    # Whole tiles, because a descriptor is slow to fill in missing rows. Their sums are not stored.
    codes = scratch((round_up(batch, tile.batch), columns), torch.int8, device)
    absmax = scratch(batch, torch.float32, device)
    marks = split_sum.unstamped(columns, device) if threshold > 0 else None
    scaling = absmax, row_scales, bias
    try:
        _quantize(target_of(device), x, threshold, codes, absmax, marks, split_sum.STAMP)
        outliers = _NO_OUTLIERS if marks is None else _gather(tile, x, codes, absmax, marks, weight)
        _multiply(tile, splits, (1, batch), codes, weight, out, scaling, outliers)
    except BaseException:
        if marks is not None:
            marks.zero_()  # as the product would have; the next call may get this memory
        raise


def int8_linear(
    x: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    bias: Tensor | None,
    threshold: float,
    out: Tensor,
) -> None:
    arguments, batch = (x, weight, row_scales, bias, threshold, out), out.numel() // len(weight)
    if not (
        _may_stream(x, batch, weight)
        and fallback.try_gluon(_GLUON, tiled_linear, STREAMED, 1, *arguments)
    ):
        tiled_linear(*choose_tile(target_of(x.device), x.dtype, batch, *weight.shape), *arguments)


def _bind(x: Tensor, weight: Tensor, *rest: Any) -> Repeat | None:
    """See `ops/shortcuts.py`."""
    out = rest[-1]
    if (batch := out.numel() // len(weight)) > ANY_BATCH:
        return None
    choice = choose_tile(target_of(x.device), x.dtype, batch, *weight.shape)
    if _may_stream(x, batch, weight):
        choice = STREAMED, 1
    launch = vars(tiled_linear)["bind"](*choice, x, weight, *rest)
    return launch and allocating(launch, out)


vars(int8_linear)["bind"] = _bind
KERNELS = (int8_quantize_rows, int8_matmul, int8_linear)
