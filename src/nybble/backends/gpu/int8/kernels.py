"""LLM.int8 in three kernels, none of which the host waits for.

    out[m, n] = (absmax[m] / 127 * sum over k of codes[m, k] * W[n, k]
                 + sum over outlier columns c of rest[m, c] * W[n, c]) * scale[n] / 127 + bias[n]

`quantize_rows` cannot know which columns other rows will mark, so it zeroes only the outliers
themselves. `gather_outliers` then puts what the codes miss of each marked column into `rest`, which
comes to the same as keeping the whole column in floating point. On Hopper the product starts
beside it, and waits for it only when it needs the list of columns.

A column is marked by a stamp, as in `split_sum`, so that no fourth kernel has to clear the marks.
"""

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import boost_of, magnitude_bits, store_rounded
from nybble.backends.gpu.runtime.hopper import (
    let_next_kernel_start,
    wait_for,
    wait_for_previous_kernel,
)
from nybble.backends.gpu.runtime.split_sum import peek_counter, sum_splits

SLOTS = tl.constexpr(16)  # outlier columns in one step
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
_GROUP = tl.constexpr(32)  # batch tiles whose inputs stay in the L2 cache together


@triton.jit
def _load_inliers(
    row: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    threshold: tl.tensor,
    marks: tl.tensor,
    stamp: tl.tensor,
) -> tl.tensor:
    values = tl.load(row + k, mask=k < K, other=0).to(tl.float32)
    is_outlier = (tl.abs(values) >= threshold) & (threshold > 0)
    if marks is not None:
        tl.store(marks + k, stamp, mask=is_outlier)
    return tl.where(is_outlier, 0.0, values)


@triton.jit(do_not_specialize=["stamp"])
def quantize_rows(
    values: tl.tensor,
    codes: tl.tensor,
    absmax: tl.tensor,
    marks: tl.tensor,
    K: tl.tensor,
    threshold: tl.tensor,
    stamp: tl.tensor,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a row. Writes `stamp` to the `marks` of columns with outliers."""
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    start = tl.program_id(0).to(tl.int64) * K
    k = tl.arange(0, CHUNK)
    # The first chunk, which is most often the whole row, stays in registers.
    inliers = _load_inliers(values + start, k, K, threshold, marks, stamp)
    magnitudes = magnitude_bits(inliers)
    for first in range(CHUNK, K, CHUNK):
        later = _load_inliers(values + start, first + k, K, threshold, marks, stamp)
        magnitudes = tl.maximum(magnitudes, magnitude_bits(later))
    largest = tl.max(magnitudes).to(tl.float32, bitcast=True)
    tl.store(absmax + tl.program_id(0), largest)

    boost = boost_of(largest)
    factor = tl.div_rn(127.0, largest * boost)
    for first in range(0, K, CHUNK):
        if first > 0:
            inliers = _load_inliers(values + start, first + k, K, threshold, None, 0)
        scaled = inliers * boost * factor
        rounded = (tl.where(scaled == scaled, scaled, 0.0) + _ROUNDER).to(tl.int32, bitcast=True)
        tl.store(codes + start + first + k, rounded.to(tl.int8), mask=first + k < K)


@triton.jit(do_not_specialize=["M", "stamp"])
def gather_outliers(
    x: tl.tensor,
    codes: tl.tensor,
    absmax: tl.tensor,
    marks: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    rest: tl.tensor,
    gathered: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    room: tl.tensor,
    stamp: tl.tensor,
    CHUNK: tl.constexpr,
    INPUT_ROWS: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    PADDING: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """List the columns, put their count in `columns[K]`, and fill `rest` [M, K].

    Its rows are padded with zeros to a multiple of `PADDING`. `gathered` [N, room], if given, gets
    the same columns of the weight.

    With more than `room` columns, gathering would cost more than it saves: `rest` then keeps every
    column in its place, for the weight as it is.
    """
    wait_for_previous_kernel(OVERLAP)
    let_next_kernel_start(OVERLAP)
    # Every program lists the columns; they all write the same values.
    count = 0
    for first in range(0, K, CHUNK):
        k = first + tl.arange(0, CHUNK)
        marked = (tl.load(marks + k, mask=k < K, other=0) == stamp).to(tl.int32)
        tl.store(columns + count + tl.cumsum(marked, 0) - 1, k, mask=marked != 0)
        count += tl.sum(marked)
    tl.store(columns + K, count)
    tl.debug_barrier()

    input_programs = tl.cdiv(M, INPUT_ROWS)
    if gathered is not None and tl.program_id(0) >= input_programs:
        first_n = (tl.program_id(0) - input_programs).to(tl.int64) * WEIGHT_ROWS
        n = first_n + tl.arange(0, WEIGHT_ROWS)[:, None]
        for first in range(0, tl.where(count <= room, count, 0), SLOTS):
            slot = first + tl.arange(0, SLOTS)[None, :]
            column = tl.load(columns + slot, mask=slot < count, other=0)
            picked = tl.load(weight + n * K + column, mask=(n < N) & (slot < count), other=0)
            tl.store(gathered + n * room + slot, picked, mask=n < N)
    else:
        m = tl.program_id(0).to(tl.int64) * INPUT_ROWS + tl.arange(0, INPUT_ROWS)[:, None]
        step = tl.load(absmax + m, mask=m < M, other=0) / 127
        if count <= room:
            for first in range(0, tl.cdiv(count, PADDING) * PADDING, SLOTS):
                slot = first + tl.arange(0, SLOTS)[None, :]
                column = tl.load(columns + slot, mask=slot < count, other=0)
                missed = _missed(x, codes, m * K + column, (m < M) & (slot < count), step)
                store_rounded(rest + m * K + slot, missed, m < M)
        else:
            for first in range(0, K, 8192 // INPUT_ROWS):
                wide = first + tl.arange(0, 8192 // INPUT_ROWS)[None, :]
                inside = (m < M) & (wide < K)
                all_missed = _missed(x, codes, m * K + wide, inside, step)
                is_marked = tl.load(marks + wide, mask=wide < K, other=0) == stamp
                store_rounded(rest + m * K + wide, tl.where(is_marked, all_missed, 0.0), inside)


@triton.jit
def _missed(
    x: tl.tensor, codes: tl.tensor, index: tl.tensor, mask: tl.tensor, step: tl.tensor
) -> tl.tensor:
    exact = tl.load(x + index, mask=mask, other=0).to(tl.float32)
    return exact - tl.load(codes + index, mask=mask, other=0).to(tl.float32) * step


@triton.jit
def _share(
    depth: tl.tensor, STEP: tl.constexpr, SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return where this split's share of `depth` starts and ends."""
    share = tl.cdiv(depth, STEP * SPLITS) * STEP
    start = tl.program_id(1) * share
    return start, tl.minimum(start + share, depth)


@triton.jit
def _operands(
    weight_rows: tl.tensor,
    input_rows: tl.tensor,
    input_mask: tl.tensor,
    first: tl.tensor,
    depth: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    k = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
    weights = tl.load(weight_rows[:, None] + k[None, :], mask=k[None, :] < depth, other=0)
    mask = (k < depth)[:, None] & input_mask[None, :]
    return weights, tl.load(input_rows[None, :] + k[:, None], mask=mask, other=0)


@triton.jit
def _add_floats(
    sums: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    # By way of float32: the interpreter cannot convert integers to bfloat16.
    weights = weights.to(tl.float32).to(OPERAND)
    return wait_for(tl.dot(weights, inputs.to(OPERAND), sums, input_precision=PRECISION), PTX)


@triton.jit
def _accumulate_and_pick(
    sums: tl.tensor,
    weight_rows: tl.tensor,
    code_rows: tl.tensor,
    rest_rows: tl.tensor,
    input_mask: tl.tensor,
    columns: tl.tensor,
    K: tl.tensor,
    room: tl.tensor,
    STEP: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Add this split's share of the integer product, and pick its outlier columns on the way.

    Also returns the count of columns and both operands of the first slots. A column is read just
    after the product has brought it into the cache: from memory, so few bytes of every row cost a
    tenth as much as the whole weight.
    """
    start, end = _share(K, STEP, SPLITS)
    end = tl.maximum(end, start + 1)  # an empty share must wait too
    # By then the list is ready, which takes longer for longer rows.
    listed_at = start + tl.minimum(K // 5, end - 1 - start) // STEP * STEP
    slot, count, pending = tl.arange(0, SLOTS), 0, tl.full((SLOTS,), -1, tl.int32)
    picked = tl.zeros((sums.shape[0], SLOTS), tl.int8)
    missed = tl.zeros((SLOTS, sums.shape[1]), rest_rows.dtype.element_ty)
    for first in range(start, end, STEP):
        weights, inputs = _operands(weight_rows, code_rows, input_mask, first, K, STEP)
        sums = tl.dot(weights, inputs, sums, out_dtype=tl.int32)
        if first == listed_at:
            wait_for_previous_kernel(OVERLAP)
            count = tl.load(columns + K, volatile=True)
            column = tl.load(columns + slot, mask=room > 0, other=0)
            mask = input_mask[None, :] & (room > 0)
            missed = tl.load(rest_rows[None, :] + slot[:, None], mask=mask, other=0)
            is_own = (slot < count) & (count <= room) & (column >= start) & (column < end)
            pending, missed = tl.where(is_own, column, -1), tl.where(is_own[:, None], missed, 0)
        is_due = (pending >= 0) & (pending < first + STEP)
        places = weight_rows[:, None] + pending[None, :]
        picked = tl.load(places, mask=is_due[None, :], other=picked)
        pending = tl.where(is_due, -1, pending)
    return sums, count, picked, missed


@triton.jit
def tile_origin(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first input and the first row of the weight for a numbered tile."""
    batch_tiles, per_group = tl.cdiv(M, TILE_M), _GROUP * tl.cdiv(N, TILE_N)
    group, within = tile // per_group * _GROUP, tile % per_group
    group_size = tl.minimum(batch_tiles - group, _GROUP)
    return (group + within % group_size) * TILE_M, within // group_size * TILE_N


@triton.jit(do_not_specialize=["M", "stamp"])
def matmul(
    codes: tl.tensor,
    weight: tl.tensor,
    given: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    absmax: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    marks: tl.tensor,
    columns: tl.tensor,
    rest: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    room: tl.tensor,
    stamp: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STEP: tl.constexpr,
    FLOAT_STEP: tl.constexpr,
    SPLITS: tl.constexpr,
    PICKS: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Without `absmax`, the bare int32 product; without `marks`, no outliers.

    If that product is `given`, as [M, N], only the rest is done. Unless it `PICKS` the first
    outlier columns on the way, which takes registers, it reads them all afterwards.
    The grid is the output tile, the share of K, and the matrix of a batch (with one split only).
    """
    first_m, first_n = tile_origin(tl.program_id(0), M, N, TILE_M, TILE_N)
    m, n = first_m.to(tl.int64) + tl.arange(0, TILE_M), first_n + tl.arange(0, TILE_N)
    matrix = tl.program_id(2).to(tl.int64)
    rows, inputs = matrix * N + tl.minimum(n, N - 1), matrix * M + m
    seen = peek_counter(workspace, SPLITS, TILE_M * TILE_N)
    # Asked for early, so that nothing waits for them at the end.
    if absmax is not None:
        scales, largest = tl.load(row_scales + rows), tl.load(absmax + m, mask=m < M, other=0)
    if bias is not None:
        offsets = tl.load(bias + rows)

    sums = tl.zeros((TILE_N, TILE_M), tl.int32)
    weight_rows, code_rows = weight + rows * K, codes + inputs * K
    rest_rows = code_rows if rest is None else rest + m * K  # unused without outliers
    PICKED: tl.constexpr = SLOTS if PICKS else 0
    if given is not None:
        sums = tl.load(given + m[None, :] * N + n[:, None], (n < N)[:, None] & (m < M)[None, :], 0)
    elif marks is None or not PICKS:
        start, end = _share(K, STEP, SPLITS)
        for first in range(start, end, STEP):
            operands = _operands(weight_rows, code_rows, m < M, first, K, STEP)
            sums = tl.dot(operands[0], operands[1], sums, out_dtype=tl.int32)
    else:
        sums, count, picked, missed = _accumulate_and_pick(
            sums, weight_rows, code_rows, rest_rows, m < M, columns, K, room, STEP, SPLITS, OVERLAP
        )
        let_next_kernel_start(OVERLAP)
    if absmax is not None:
        sums = sums.to(tl.float32) * (largest / 127)[None, :]
    if marks is not None:
        if PICKS:
            sums = _add_floats(sums, picked, missed, OPERAND, PRECISION, PTX)
        else:
            count = tl.load(columns + K)
        if count <= room:
            start, end = _share(count - PICKED, SLOTS, SPLITS)
            for first in tl.range(start + PICKED, end + PICKED, SLOTS, num_stages=1):
                slot = tl.multiple_of(first, SLOTS) + tl.arange(0, SLOTS)
                column = tl.load(columns + slot, mask=slot < count, other=0)
                picked = tl.load(weight_rows[:, None] + column[None, :])
                missed = tl.load(rest_rows[None, :] + slot[:, None], mask=(m < M)[None, :], other=0)
                sums = _add_floats(sums, picked, missed, OPERAND, PRECISION, PTX)
        else:
            start, end = _share(K, FLOAT_STEP, SPLITS)
            for first in range(start, end, FLOAT_STEP):
                operands = _operands(weight_rows, rest_rows, m < M, first, K, FLOAT_STEP)
                sums = _add_floats(sums, operands[0], operands[1], OPERAND, PRECISION, PTX)

    is_last, total = sum_splits(sums, workspace, seen, stamp, SPLITS)
    if is_last:
        if absmax is not None:
            total *= (scales / 127)[:, None]
        if bias is not None:
            total += offsets.to(tl.float32)[:, None]
        inside = (n < N)[:, None] & (m < M)[None, :]
        store_rounded(out + inputs[None, :] * N + n[:, None], total, inside)

    if marks is not None:
        programs = tl.num_programs(0) * SPLITS
        for first in range((tl.program_id(0) * SPLITS + tl.program_id(1)) * 128, K, programs * 128):
            k = first + tl.arange(0, 128)
            tl.store(marks + k, 0, mask=k < K)
