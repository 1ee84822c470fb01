"""LoRA adapters, read as they are stored. A launch of these costs the host a third of cuBLAS'.

`PLACES` has four numbers for each adapter: its first rank, its ranks, its first output and its
outputs. A weight is rounded to the input's dtype as it is read.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import store_rounded
from nybble.backends.gpu.runtime import split_sum
from nybble.backends.gpu.runtime.hopper import wait_for
from nybble.backends.gpu.runtime.launch import INTERPRETED, float_operands, launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan
from nybble.backends.reference import HELPERS
from nybble.formats.scales import block_count

_HAS_PTX = tl.constexpr(not INTERPRETED)
_ROWS, _COLUMNS, _SPLITS = 64, 64, 4
# cuBLAS is faster for a high rank, and for a middling one as soon as the GPU limits the step.
_LOW_RANK, _MAX_RANK, _MAX_WORK = 16, 64, 64 * 2048


@triton.jit
def _load(matrix: tl.tensor, mask: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(matrix + at, inside, 0)
    return values if mask is None else values * tl.load(mask + at, inside, 0).to(values.dtype)


@triton.jit(do_not_specialize=["rows", "stamp"])
def _narrow(
    x: tl.tensor,
    low: tl.tensor,
    matrices: tl.tuple,
    masks: tl.tuple,
    scales: tl.tuple,
    rows: tl.tensor,
    workspace: tl.tensor,
    stamp: tl.tensor,
    PLACES: tl.constexpr,
    RANKS: tl.constexpr,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    BACKWARD: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Fill `low`. The grid is the adapter of a tile of rows, and the split."""
    seen, r = split_sum.peek_counter(workspace, SPLITS, ROWS * PADDED), tl.arange(0, PADDED)
    m = (tl.program_id(0) // len(matrices)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    for i in tl.static_range(len(matrices)):
        if tl.program_id(0) % len(matrices) == i:
            sums, has_rank = tl.zeros((ROWS, PADDED), tl.float32), r < PLACES[4 * i + 1]
            depth = PLACES[4 * i + 3] if BACKWARD else SIZE
            for first in range(tl.program_id(1) * COLUMNS, depth, SPLITS * COLUMNS):
                k = tl.multiple_of(first, COLUMNS) + tl.arange(0, COLUMNS)
                at, wanted = m * SIZE + k, (m < rows) & (k < depth)
                if BACKWARD:
                    values = tl.load(x + PLACES[4 * i + 2] + at, wanted, 0)
                    own = k[:, None] * PLACES[4 * i + 1] + r
                else:
                    values, own = _load(x, masks[i], at, wanted), k[:, None] + r * SIZE
                weights = tl.load(matrices[i] + own, (k < depth)[:, None] & has_rank, 0)
                weights = weights.to(tl.float32) * scales[i] if BACKWARD else weights
                sums = wait_for(tl.dot(values.to(OPERAND), weights.to(OPERAND), sums), _HAS_PTX)
            is_last, total = split_sum.sum_splits(sums, workspace, seen, stamp, SPLITS)
            if is_last:
                store_rounded(low + m * RANKS + PLACES[4 * i] + r, total, (m < rows) & has_rank)


@triton.jit(do_not_specialize=["rows"])
def _widen(
    out: tl.tensor,
    low: tl.tensor,
    matrices: tl.tuple,
    masks: tl.tuple,
    scales: tl.tuple,
    rows: tl.tensor,
    PLACES: tl.constexpr,
    RANKS: tl.constexpr,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    BACKWARD: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add to a tile of `out` what every adapter that reaches it makes of `low`."""
    first, r = tl.program_id(0) * COLUMNS, tl.arange(0, PADDED)
    m, n = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS), first + tl.arange(0, COLUMNS)
    at, wanted = m[:, None] * SIZE + n, (m < rows)[:, None] & (n < SIZE)
    before, total = tl.load(out + at, wanted, 0), tl.zeros((ROWS, COLUMNS), tl.float32)
    for i in tl.static_range(len(matrices)):
        own = n if BACKWARD else n - PLACES[4 * i + 2]
        end = SIZE if BACKWARD else PLACES[4 * i + 2] + PLACES[4 * i + 3]
        if (first < end) & (first + COLUMNS > (0 if BACKWARD else PLACES[4 * i + 2])):
            has_rank, inside = r < PLACES[4 * i + 1], (own >= 0) & (n < end)
            places = r[:, None] * SIZE + own if BACKWARD else r[:, None] + own * PLACES[4 * i + 1]
            weights = tl.load(matrices[i] + places, has_rank[:, None] & inside, 0)
            weights = weights if BACKWARD else weights.to(tl.float32) * scales[i]
            inputs = low + m[:, None] * RANKS + PLACES[4 * i] + r
            values = tl.load(inputs, (m < rows)[:, None] & has_rank, 0)
            term = tl.where(inside, tl.dot(values.to(OPERAND), weights.to(OPERAND)), 0.0)
            if BACKWARD and masks[i] is not None:
                term *= tl.load(masks[i] + at, wanted, 0).to(tl.float32)
            total += term
    store_rounded(out + at, before.to(tl.float32) + total, wanted)


@triton.jit
def _summed(
    wide: tl.tensor,
    mask: tl.tensor,
    narrow: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    has_rank: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    RANKS: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Return `wide[:, n].T @ narrow`."""
    sums = tl.zeros((n.shape[0], has_rank.shape[0]), tl.float32)
    for first in range(0, rows, ROWS):
        m, r = first + tl.arange(0, ROWS).to(tl.int64), tl.arange(0, has_rank.shape[0])
        left = _load(wide, mask, n[:, None] + m * SIZE, inside[:, None] & (m < rows))
        right = tl.load(narrow + m[:, None] * RANKS + r, (m < rows)[:, None] & has_rank, 0)
        sums = wait_for(tl.dot(left.to(OPERAND), right.to(OPERAND), sums), _HAS_PTX)
    return sums


@triton.jit(do_not_specialize=["rows"])
def _sum_over_rows(
    x: tl.tensor,
    low: tl.tensor,
    grad: tl.tensor,
    grad_low: tl.tensor,
    downs: tl.tuple,
    ups: tl.tuple,
    masks: tl.tuple,
    scales: tl.tuple,
    rows: tl.tensor,
    PLACES: tl.constexpr,
    RANKS: tl.constexpr,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill the gradients. The grid is the tile of columns, the adapter, and A or B."""
    first, r = tl.program_id(0) * COLUMNS, tl.arange(0, PADDED)
    n = first + tl.arange(0, COLUMNS)
    for i in tl.static_range(len(downs)):
        has_rank, is_own = r < PLACES[4 * i + 1], tl.program_id(1) == i
        if is_own & (tl.program_id(2) == 0) & (first < INPUTS):
            inside, narrow = n < INPUTS, grad_low + PLACES[4 * i]
            sums = _summed(
                x, masks[i], narrow, rows, inside, has_rank, n, INPUTS, RANKS, OPERAND, ROWS
            )
            store_rounded(downs[i] + n[:, None] + r * INPUTS, sums, inside[:, None] & has_rank)
        if is_own & (tl.program_id(2) == 1) & (first < PLACES[4 * i + 3]):
            inside, wide = n < PLACES[4 * i + 3], grad + PLACES[4 * i + 2]
            sums = _summed(
                wide,
                None,
                low + PLACES[4 * i],
                rows,
                inside,
                has_rank,
                n,
                OUTPUTS,
                RANKS,
                OPERAND,
                ROWS,
            )
            places = ups[i] + n[:, None] * PLACES[4 * i + 1] + r
            store_rounded(places, sums * scales[i], inside[:, None] & has_rank)


def _settings(plan: Plan, x: Operand, ups: Sequence[Operand], starts: Any) -> dict[str, Any] | None:
    """Return the constants that all kernels share, or None if they would not pay."""
    target, (heights, ranks) = target_of(plan.device), zip(*(up.shape for up in ups), strict=True)
    padded = max(triton.next_power_of_2(max(ranks)), _LOW_RANK)
    pays = padded == _LOW_RANK or (padded <= _MAX_RANK and padded * x.shape[0] <= _MAX_WORK)
    if not (pays and x.dtype.itemsize == 2 and (INTERPRETED or target.capability >= 80)):
        return None
    places = zip(itertools.accumulate(ranks, initial=0), ranks, starts, heights, strict=False)
    settings = {"PLACES": tuple(itertools.chain(*places)), "RANKS": sum(ranks), "PADDED": padded}
    settings |= {"ROWS": _ROWS, "COLUMNS": _COLUMNS, "num_stages": 4}
    return settings | {"OPERAND": float_operands(target, x.dtype)["OPERAND"]}


def add_adapters(plan: Plan, x: Operand, out: Operand | None, *rest: Any) -> None:
    (downs, ups, masks, starts, scales, backward, low), (rows, size) = rest, x.shape
    if (settings := _settings(plan, x, ups, starts)) is None:
        return HELPERS["add_adapters"](plan, x, out, *rest)
    first, second = (ups, downs) if backward else (downs, ups)
    others, settings["BACKWARD"] = (masks, tuple(map(float, scales)), rows), backward
    tiles, padded = block_count(rows, _ROWS), settings["PADDED"]
    workspace = split_sum.workspace(plan, tiles * len(ups), _SPLITS, _ROWS * padded)
    own = {"SIZE": size, "SPLITS": _SPLITS, "COLUMNS": _COLUMNS * (1 + (padded == _LOW_RANK))}
    grid, operands = (tiles * len(ups), _SPLITS, 1), (x, low, first, *others, workspace)
    plan.main.append(launch(plan, _narrow, grid, *operands, split_sum.STAMP, **settings | own))
    if out is not None and out.numel():
        grid, settings["SIZE"] = (block_count(out.shape[1], _COLUMNS), tiles, 1), out.shape[1]
        plan.main.append(launch(plan, _widen, grid, out, low, second, *others, **settings))


def adapter_gradients(plan: Plan, *args: Any) -> None:
    x, low, grad, grad_low, _, ups, masks, starts, scales, *outs = args
    if (settings := _settings(plan, x, ups, starts)) is None:
        return HELPERS["adapter_gradients"](plan, *args)
    settings |= {"INPUTS": x.shape[1], "OUTPUTS": grad.shape[1]}
    widest = max(x.shape[1], *(up.shape[0] for up in ups))
    grid = block_count(widest, settings["COLUMNS"]), len(ups), 2
    lists = tuple(outs[: len(ups)]), tuple(outs[len(ups) :]), masks, tuple(map(float, scales))
    operands = x, low, grad, grad_low, *lists, x.shape[0]
    plan.main.append(launch(plan, _sum_over_rows, grid, *operands, **settings))


PLANNERS = (add_adapters, adapter_gradients)
