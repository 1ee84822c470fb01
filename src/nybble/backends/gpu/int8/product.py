"""Row-wise int8: choosing the kernels, and planning them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.gpu.int8 import kernels
from nybble.backends.gpu.int8.padding import padded_rows
from nybble.backends.gpu.int8.tiles import STREAMED, Tile, choose_tile, suits_streaming
from nybble.backends.gpu.runtime import split_sum
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.hopper import early_launch
from nybble.backends.gpu.runtime.launch import ROW_MULTIPLE, float_operands, launch, target_of
from nybble.backends.plan import Operand, Plan, Step, in_pytorch
from nybble.formats.layouts import round_up
from nybble.formats.scales import block_count
from nybble.internals.triton import gluon_descriptor, gluon_kernels

_MAX_MATRICES = 65535  # the grid's limit
_MIN_PADDED = 256  # shorter rows are read as they are
_STREAMED = f"{__package__}.streamed"


class _Outliers(NamedTuple):
    """See `kernels.gather_outliers`."""

    marks: Operand | None = None
    indices: Operand | None = None
    rest: Operand | None = None
    gathered: Operand | None = None


_NO_OUTLIERS = _Outliers()


def _chunk(columns: int, most: int) -> int:
    return min(max(1 << (columns - 1).bit_length(), 512), most)


def _quantize(
    plan: Plan, values: Operand, threshold: float, outs: tuple[Any, Operand, Any], stamp: int
) -> Step:
    """`outs` are the codes, each row's absmax, and the marks of the outlier columns or None."""
    columns, rows = values.shape[-1], outs[1].numel()
    chunk = _chunk(columns, 16384)
    return launch(
        plan,
        kernels.quantize_rows,
        rows,
        *(values, *outs, columns, float(threshold), stamp),
        CHUNK=chunk,
        num_warps=min(chunk // 512, 16),
        enable_fp_fusion=False,
        **early_launch(target_of(plan.device)),
    )


def int8_quantize_rows(
    plan: Plan, values: Operand, threshold: float, codes: Operand, absmax: Operand, found: Operand
) -> None:
    plan.prologue.append(in_pytorch("clearing the marks", Tensor.zero_, found))
    marks = found.part(found.shape, dtype=torch.int8) if threshold > 0 else None
    plan.main.append(_quantize(plan, values, threshold, (codes, absmax, marks), 1))


def _choose_and_plan(planner: Any, plan: Plan, x: Operand, weight: Operand, *rest: Any) -> None:
    """Run `planner`, which is `tiled_matmul` or `tiled_linear`, with the fastest tile."""
    *matrices, rows, columns = weight.shape
    is_one = matrices in ([], [1])
    sizes = x.shape[:-1].numel() if is_one else x.shape[1], rows, columns
    target = target_of(plan.device)
    # Float input is quantized into aligned memory first.
    is_aligned = weight.data_ptr() % 16 == 0 and (x.dtype != torch.int8 or x.data_ptr() % 16 == 0)
    may_stream = is_one and is_aligned and suits_streaming(target, x.dtype, *sizes)
    if not (
        may_stream
        and gluon_kernels(_STREAMED) is not None
        and attempt("Gluon int8", planner, plan, STREAMED, 1, x, weight, *rest)
    ):
        tile, splits = choose_tile(target, x.dtype, *sizes)
        planner(plan, tile, splits if is_one else 1, x, weight, *rest)


def int8_matmul(plan: Plan, a: Operand, b: Operand, out: Operand) -> None:
    if len(b.shape) == 2:
        _choose_and_plan(tiled_matmul, plan, a, b, out)
        return
    for first in range(0, b.shape[0], _MAX_MATRICES):
        count = min(_MAX_MATRICES, b.shape[0] - first)
        parts = (x.part((count, *x.shape[1:]), first * x.shape[1:].numel()) for x in (a, b, out))
        _choose_and_plan(tiled_matmul, plan, *parts)


def int8_linear(
    plan: Plan, x: Operand, weight: Any, bias: Operand | None, transpose: bool, out: Operand
) -> None:
    _choose_and_plan(tiled_linear, plan, x, *weight.tensors, bias, weight.format.threshold, out)


def tiled_matmul(plan: Plan, tile: Tile, splits: int, a: Operand, b: Operand, out: Operand) -> None:
    """Plan one tile shape. Only one matrix may be split or streamed."""
    matrices = b.shape[:-2].numel()
    grid_sizes = matrices, a.shape[:-1].numel() // matrices
    _multiply(plan, tile, splits, grid_sizes, *_padded(plan, a, b), out)


def tiled_linear(
    plan: Plan,
    tile: Tile,
    splits: int,
    x: Operand,
    weight: Operand,
    row_scales: Operand,
    bias: Operand | None,
    threshold: float,
    out: Operand,
) -> None:
    """Plan one tile shape."""
    x, weight = _padded(plan, x, weight)
    rows, columns = weight.shape
    batch = out.numel() // rows
    # Whole tiles, because a descriptor is slow to fill in missing rows. Their sums are not stored.
    codes = plan.scratch((round_up(batch, tile.batch), columns), torch.int8)
    absmax = plan.scratch((batch,), torch.float32)
    marks = split_sum.unstamped(plan, columns) if threshold > 0 else None
    plan.prologue.append(_quantize(plan, x, threshold, (codes, absmax, marks), split_sum.STAMP))
    outliers = _gather(plan, tile, x, codes, absmax, marks, weight) if marks else _NO_OUTLIERS
    scaling = absmax, row_scales, bias
    _multiply(plan, tile, splits, (1, batch), codes, weight, out, scaling, outliers)


def _padded(plan: Plan, inputs: Operand, weight: Operand) -> tuple[Operand, Operand]:
    if weight.shape[-1] % ROW_MULTIPLE and weight.shape[-1] > _MIN_PADDED:
        return padded_rows(plan, inputs), padded_rows(plan, weight)
    return inputs, weight


def _room(columns: int) -> int:
    """Return the most outlier columns that cost less to gather than a pass over the weight."""
    return columns // 256 * 16


def _gather(plan: Plan, tile: Tile, *operands: Operand) -> _Outliers:
    x, _, absmax, marks, weight = operands
    (rows, columns), batch = weight.shape, absmax.numel()
    indices = plan.scratch((columns + 1,), torch.int32)
    rest = plan.scratch((batch, columns), x.dtype)
    # Each program keeps the product off its multiprocessor, so there must not be too many.
    input_rows, weight_rows = 16 if batch <= 128 else 32, 1024 if batch <= tile.batch else 512
    programs, gathered, padding = block_count(batch, input_rows), None, kernels.SLOTS.value
    if tile == STREAMED:  # the other kernel picks the weight's columns itself
        gathered, padding = plan.scratch((rows, _room(columns)), torch.int8), tile.float_step
        programs += block_count(rows, weight_rows)
    step = launch(
        plan,
        kernels.gather_outliers,
        programs,
        *(*operands, indices, rest, gathered),
        *(batch, rows, columns, _room(columns), split_sum.STAMP),
        CHUNK=_chunk(columns, 4096),
        INPUT_ROWS=input_rows,
        WEIGHT_ROWS=weight_rows,
        PADDING=padding,
        num_warps=8,
        **early_launch(target_of(plan.device)),
    )
    plan.prologue.append(step)
    return _Outliers(marks, indices, rest, gathered)


def _multiply(
    plan: Plan,
    tile: Tile,
    splits: int,
    grid_sizes: tuple[int, int],
    codes: Operand,
    weight: Operand,
    out: Operand,
    scaling: tuple[Operand | None, ...] = (None, None, None),
    outliers: _Outliers = _NO_OUTLIERS,
) -> None:
    """`grid_sizes` are the number of matrices and the batch; `codes` may have more rows."""
    (matrices, batch), (rows, columns) = grid_sizes, weight.shape[-2:]
    target, (marks, indices, rest, gathered) = target_of(plan.device), outliers
    tiles = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    sizes = batch, rows, columns, _room(columns)
    if tile == STREAMED:
        gluon: Any = gluon_kernels(_STREAMED)
        step = launch(
            plan,
            gluon.streamed_matmul,
            min(tiles, target.multiprocessors),
            *map(_descriptor, (codes, weight, rest, gathered), (tile.batch, tile.rows) * 2),
            *(out, *scaling, marks, indices, *sizes),
            STAGES=tile.stages,
            num_warps=tile.warps,
            launch_pdl=True,
        )
    else:
        workspace = split_sum.workspace(plan, tiles, splits, tile.batch * tile.rows)
        step = launch(
            plan,
            kernels.matmul,
            (tiles, splits, matrices),
            *(codes, weight, out, workspace, *scaling, marks, indices, rest),
            *(*sizes, split_sum.STAMP),
            TILE_M=tile.batch,
            TILE_N=tile.rows,
            STEP=tile.step,
            FLOAT_STEP=tile.float_step,
            SPLITS=splits,
            PTX=target.has_ptx,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **float_operands(target, rest.dtype if rest else torch.float32),
            **(early_launch(target) if rest else {"OVERLAP": False}),
        )
    plan.main.append(step)


def _descriptor(matrix: Operand | None, tile_rows: int) -> Any:
    if matrix is None:
        return None
    shape = [matrix.shape[:-1].numel(), matrix.shape[-1]]
    block = [tile_rows, STREAMED.step // matrix.dtype.itemsize]
    return gluon_descriptor(matrix, shape, [shape[1], 1], block)
