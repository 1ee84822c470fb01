"""Dequantizing a weight in groups, and its products with a few rows and with chosen experts."""

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import store_rounded
from nybble.backends.gpu.experts.kernels import _expert_of, _locate_tile
from nybble.backends.gpu.four_bit.kernels import _finish, _locate
from nybble.backends.gpu.groups.decoding import levels_of, load_factors, load_pairs, load_values
from nybble.backends.gpu.runtime.hopper import let_next_kernel_start, wait_for_previous_kernel
from nybble.backends.gpu.runtime.split_sum import peek_counter


@triton.jit
def pick_columns(
    x: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    wanted = tl.load(order + at % COLUMNS)
    exists = (at < count) & (wanted >= 0) & (wanted < COLUMNS)
    values = tl.load(x + at // COLUMNS * COLUMNS + wanted, mask=exists, other=float("nan"))
    tl.store(out + at, values, mask=at < count)


@triton.jit
def decode_groups(
    codes: tl.tensor,
    scales: tl.tensor,
    high_bits: tl.tensor,
    zero_points: tl.tensor,
    offsets: tl.tensor,
    outer_scales: tl.tensor,
    outer_offsets: tl.tensor,
    divisors: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tensors = codes, scales, high_bits, zero_points, offsets, outer_scales, outer_offsets, divisors
    COLUMNS: tl.constexpr = LAYOUT[0]
    ACROSS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    first = tl.program_id(0) % ACROSS * WIDTH
    values = load_values(tensors, tl.minimum(rows, ROWS - 1), first, WIDTH, RUN, LAYOUT)
    columns = first + tl.arange(0, WIDTH)[None, :]
    store_rounded(out + rows * COLUMNS + columns, values, (rows < ROWS) & (columns < COLUMNS))


@triton.jit(do_not_specialize=["batch", "stamp"])
def narrow_groups(
    codes: tl.tensor,
    scales: tl.tensor,
    high_bits: tl.tensor,
    zero_points: tl.tensor,
    offsets: tl.tensor,
    outer_scales: tl.tensor,
    outer_offsets: tl.tensor,
    divisors: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    batch: tl.tensor,
    stamp: tl.tensor,
    N: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    SCALED_RUN: tl.constexpr,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """out = x @ W.T + bias. It multiplies the bare levels, and scales the few sums in float32.

    The runs of a step are the batch of a batched product, which deals them out to the warps. Axis 0
    of the grid is the output tile, and axis 1 the share of the columns. With a SCALED_RUN, it
    multiplies the weights instead, which it decodes in runs of that length.
    """
    tensors = codes, scales, high_bits, zero_points, offsets, outer_scales, outer_offsets, divisors
    K: tl.constexpr = LAYOUT[0]
    WIDTH: tl.constexpr = RUNS * RUN
    EVEN: tl.constexpr = STEPS * WIDTH * SPLITS == K
    first_m, n, rows = _locate(batch, N, K, TILE_M, TILE_N)
    m = first_m + tl.arange(0, TILE_M)
    seen = peek_counter(workspace, SPLITS, TILE_M * TILE_N)
    start, within = tl.program_id(1) * (STEPS * WIDTH), tl.arange(0, RUNS)[:, None] * RUN

    scale, zero, offset = load_factors(tensors, rows[None, :], start + within, LAYOUT)
    sums = tl.zeros((RUNS, TILE_N, TILE_M), tl.float32)
    for step in range(STEPS):
        first = start + step * WIDTH
        if SCALED_RUN:
            values = load_values(tensors, rows[:, None], first, WIDTH, SCALED_RUN, LAYOUT)
            levels = values.to(OPERAND).reshape(TILE_N, RUNS, RUN).permute(1, 0, 2)
            scale = tl.full(scale.shape, 1, tl.float32)
        else:
            pairs = load_pairs(tensors, rows[:, None], first, WIDTH, LAYOUT)
            pairs = pairs.reshape(TILE_N, RUNS, RUN // 2).permute(1, 0, 2)
            levels = levels_of(pairs, zero, LAYOUT, OPERAND)
        # Triton does not prefetch loads this small.
        following = load_factors(tensors, rows[None, :], first + WIDTH + within, LAYOUT)
        k = (first + within + tl.arange(0, RUN)[None, :])[:, :, None]
        inside = (EVEN | (first + within < K))[:, :, None] & (m < batch)[None, None, :]
        inputs = tl.load(x + m[None, None, :] * K + k, mask=inside, other=0).to(OPERAND)
        sums += tl.dot(levels, inputs, input_precision=PRECISION) * scale[:, :, None]
        if offsets is not None and not SCALED_RUN:
            sums += offset[:, :, None] * tl.sum(inputs.to(tl.float32), axis=1)[:, None, :]
        scale, zero, offset = following

    _finish(tl.sum(sums, axis=0), bias, out, workspace, seen, stamp, m, n, batch, N, SPLITS)


@triton.jit
def experts_in_groups(
    codes: tl.tensor,
    scales: tl.tensor,
    high_bits: tl.tensor,
    zero_points: tl.tensor,
    offsets: tl.tensor,
    outer_scales: tl.tensor,
    outer_offsets: tl.tensor,
    divisors: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN: tl.constexpr,
    SHARE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The product of `experts/kernels.py`, whose sorted pairs are `order` and `counts`."""
    tensors = codes, scales, high_bits, zero_points, offsets, outer_scales, outer_offsets, divisors
    N: tl.constexpr = ROWS if TRANSPOSE else LAYOUT[0]
    K: tl.constexpr = LAYOUT[0] if TRANSPOSE else ROWS
    ACROSS: tl.constexpr = (N + TILE_N - 1) // TILE_N
    tile, first_n = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * TILE_N
    m, n = tl.arange(0, TILE_M), first_n + tl.arange(0, TILE_N)
    if order is None:
        expert, left, pair = _expert_of(choices, tile, True, EXPERTS), 1, tile + m
    else:
        expert, first, left = _locate_tile(counts, tile, EXPERTS, TILE_M)
        pair = tl.load(order + first + m, mask=m < left, other=0)
    pair = pair.to(tl.int64)[:, None]

    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    if expert < EXPERTS:
        first_row = expert.to(tl.int64) * ROWS
        for first_k in range(0, K, TILE_K):
            k = first_k + tl.arange(0, TILE_K)
            inside = (K % TILE_K == 0) | (k[None, :] < K)
            values = tl.load(x + pair // SHARE * K + k[None, :], mask=inside, other=0).to(OPERAND)
            rows = first_row + tl.minimum(n if TRANSPOSE else k, ROWS - 1)[:, None]
            if TRANSPOSE:
                weights = load_values(tensors, rows, first_k, TILE_K, RUN, LAYOUT).to(OPERAND).T
            else:
                weights = load_values(tensors, rows, first_n, TILE_N, RUN, LAYOUT).to(OPERAND)
            if TILE_M > 1:
                sums = tl.dot(values, weights, sums, input_precision=PRECISION)
            else:
                sums += tl.sum(weights * values.T, axis=0)[None, :]
        if bias is not None:
            sums += tl.load(bias + expert * N + n, mask=n < N).to(tl.float32)[None, :]
    store_rounded(out + pair * N + n[None, :], sums, (m < left)[:, None] & (n < N)[None, :])
