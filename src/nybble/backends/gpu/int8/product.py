"""Row-wise int8: choosing the kernels, and planning them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble.backends import one_step
from nybble.backends.gpu.int8 import kernels, tiles
from nybble.backends.gpu.int8.padding import padded_rows
from nybble.backends.gpu.int8.tiles import STREAMED, VENDOR, Tile
from nybble.backends.gpu.runtime import choices, split_sum
from nybble.backends.gpu.runtime.fallback import attempt
from nybble.backends.gpu.runtime.hopper import early_launch
from nybble.backends.gpu.runtime.launch import ROW_MULTIPLE, all_registers, float_operands, launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan, Step, in_pytorch
from nybble.backends.reference import int8 as reference
from nybble.formats.layouts import round_up
from nybble.formats.scales import block_count
from nybble.internals.pytorch import integer_product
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


def _choose_and_plan(planner: Any, plan: Plan, x: Operand, weight: Operand, *rest: Any) -> bool:
    """Run `planner`, which is `tiled_matmul` or `tiled_linear`, with the fastest tile, if any."""
    *matrices, rows, columns = weight.shape
    is_one, target = matrices in ([], [1]), target_of(plan.device)
    sizes = x.shape[:-1].numel() if is_one else x.shape[1], rows, columns
    # Float input is quantized into aligned memory first.
    is_aligned = weight.data_ptr() % 16 == 0 and (x.dtype != torch.int8 or x.data_ptr() % 16 == 0)
    name = choices.chosen(plan.device, x.dtype, "int8", *sizes)
    tuned = [tile for tile in tiles.candidates(target, x.dtype) if tile.name == name]
    for tile in (*tuned, *tiles.preferred(target, x.dtype, *sizes)):
        if not tiles.suits(tile, columns) or (tile in (STREAMED, VENDOR) and not is_one):
            continue
        arguments = plan, tile, tiles.splits_for(target, tile, *sizes) if is_one else 1
        if tile != STREAMED:
            planner(*arguments, x, weight, *rest)
            return True
        may_stream = is_aligned and gluon_kernels(_STREAMED) is not None
        if may_stream and attempt("Gluon int8", planner, *arguments, x, weight, *rest):
            return True
    return False


def int8_matmul(plan: Plan, a: Operand, b: Operand, out: Operand) -> None:
    parts = [(a, b, out)] if len(b.shape) == 2 else []
    for first in range(0, 0 if parts else b.shape[0], _MAX_MATRICES):
        count = min(_MAX_MATRICES, b.shape[0] - first)
        own = (x.part((count, *x.shape[1:]), first * x.shape[1:].numel()) for x in (a, b, out))
        parts.append((*own,))  # type: ignore[arg-type]
    for part in parts:
        if not _choose_and_plan(tiled_matmul, plan, *part):
            one_step(reference.int8_matmul)(plan, *part)


def int8_linear(
    plan: Plan, x: Operand, weight: Any, bias: Operand | None, transpose: bool, out: Operand
) -> None:
    if not _choose_and_plan(
        tiled_linear, plan, x, *weight.tensors, bias, weight.format.threshold, out
    ):
        one_step(reference.int8_linear)(plan, x, weight, bias, transpose, out)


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
    count = block_count(batch, tile.batch) * block_count(rows, tile.rows)
    sizes = batch, rows, columns, _room(columns)
    if tile == STREAMED:
        gluon: Any = gluon_kernels(_STREAMED)
        step = launch(
            plan,
            gluon.streamed_matmul,
            min(count, target.multiprocessors),
            *map(_descriptor, (codes, weight, rest, gathered), (tile.batch, tile.rows) * 2),
            *(out, *scaling, marks, indices, *sizes),
            STAGES=tile.stages,
            num_warps=tile.warps,
            launch_pdl=True,
        )
    else:
        workspace = split_sum.workspace(plan, count, splits, tile.batch * tile.rows)
        sums = None
        if tile == VENDOR:
            sums = plan.temporary((batch, rows), torch.int32)
            operands = codes.part((codes.shape[:-1].numel(), columns)), weight.part((rows, columns))
            plan.main.append(plan.returned_by(sums, "cuBLAS", _vendors_sums, *operands))
        step = launch(
            plan,
            kernels.matmul,
            (count, splits, matrices),
            *(codes, weight, sums, out, workspace, *scaling, marks, indices, rest),
            *(*sizes, split_sum.STAMP),
            TILE_M=tile.batch,
            TILE_N=tile.rows,
            STEP=tile.step,
            FLOAT_STEP=tile.float_step,
            SPLITS=splits,
            PICKS=tile.picks,
            PTX=target.has_ptx,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **({} if target.is_hopper else all_registers(target)),
            **float_operands(target, rest.dtype if rest else torch.float32),
            **(early_launch(target) if rest and tile.picks else {"OVERLAP": False}),
        )
    plan.main.append(step)


def _vendors_sums(codes: Tensor, weight: Tensor) -> Tensor:
    """cuBLAS takes more than 16 inputs, and sizes and addresses that are multiples of 16."""

    def fitted(matrix: Tensor, rows: int) -> Tensor:
        more = 0, -matrix.shape[1] % ROW_MULTIPLE, 0, rows - len(matrix)
        return pad(matrix, more) if any(more) or matrix.data_ptr() % ROW_MULTIPLE else matrix

    left = fitted(codes, round_up(len(codes), 32))
    right = fitted(weight, round_up(len(weight), ROW_MULTIPLE))
    return integer_product(left, right.T)[:, : len(weight)].contiguous()


def _descriptor(matrix: Operand | None, tile_rows: int) -> Any:
    if matrix is None:
        return None
    shape = [matrix.shape[:-1].numel(), matrix.shape[-1]]
    block = [tile_rows, STREAMED.step // matrix.dtype.itemsize]
    return gluon_descriptor(matrix, shape, [shape[1], 1], block)
