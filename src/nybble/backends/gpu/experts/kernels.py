"""out[p] = x[p // SHARE] @ W[choices[p]].T + bias[choices[p]], for each pair p of token and choice.

Many pairs are first sorted by expert, and a program multiplies a tile of one expert's pairs on the
tensor cores. With few, each pair has programs of its own, which need no sorting.
"""

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import load_scales, store_rounded
from nybble.backends.gpu.four_bit.nibbles import decode_bytes

_CHUNK = tl.constexpr(2048)


@triton.jit
def _expert_of(
    choices: tl.tensor, at: tl.tensor, mask: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """A choice that names no expert counts as one more."""
    choice = tl.load(choices + at, mask=mask, other=-1)
    return tl.where((choice >= 0) & (choice < EXPERTS), choice, EXPERTS).to(tl.int32)


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(
    choices: tl.tensor, order: tl.tensor, counts: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr
) -> None:
    """Each expert's program counts the pairs of those before it, and then places its own."""
    expert, before = tl.program_id(0), tl.zeros((_CHUNK,), tl.int32)
    for first in range(0, pairs, _CHUNK):
        at = first + tl.arange(0, _CHUNK)
        before += (_expert_of(choices, at, at < pairs, EXPERTS) < expert).to(tl.int32)
    start = tl.sum(before)
    end = start
    for first in range(0, pairs, _CHUNK):
        at = first + tl.arange(0, _CHUNK)
        is_own = (_expert_of(choices, at, at < pairs, EXPERTS) == expert) & (at < pairs)
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32)) - 1, at, mask=is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, end - start)


@triton.jit
def _locate_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TILE_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's expert, its first place in the order, and how many pairs are left there."""
    each = tl.arange(0, triton.next_power_of_2(EXPERTS + 1))
    sizes = tl.load(counts + each, mask=each <= EXPERTS, other=0)
    tiles = tl.cdiv(sizes, TILE_M)
    is_before = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    done = (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE_M
    first = tl.sum(tl.where(is_before, sizes, 0)) + done
    return expert, first, tl.sum(tl.where(each == expert, sizes, 0)) - done


@triton.jit
def grouped_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    BY_PAIR: tl.constexpr,
    DECODER: tl.constexpr,
    RUN: tl.constexpr,
    RUN_SHIFT: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Without a `DECODER`, `codes` are numbers, and `absmax` is None or has int8's row scales.

    If `BY_PAIR`, the stack holds a matrix for each pair, and not for each expert.
    """
    N: tl.constexpr = ROWS if TRANSPOSE else COLUMNS
    K: tl.constexpr = COLUMNS if TRANSPOSE else ROWS
    TILE_N: tl.constexpr = TILE_ROWS if TRANSPOSE else TILE_COLUMNS
    TILE_K: tl.constexpr = TILE_COLUMNS if TRANSPOSE else TILE_ROWS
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
        first_row = (tile if BY_PAIR else expert).to(tl.int64) * ROWS
        inputs = x + pair // SHARE * K + tl.arange(0, TILE_K)[None, :]
        for first_k in range(0, K, TILE_K):
            rows = (first_n if TRANSPOSE else first_k) + tl.arange(0, TILE_ROWS)[:, None]
            weights = _load_weights(
                (codes, absmax, nested_absmax, nested_code, nested_offset),
                first_row + rows,
                (ROWS % TILE_ROWS == 0) | (rows < ROWS),
                first_k if TRANSPOSE else first_n,
                COLUMNS,
                TILE_COLUMNS,
                DECODER,
                RUN,
                RUN_SHIFT,
                GROUP_SHIFT,
                OPERAND,
            )
            inside = (K % TILE_K == 0) | (first_k + tl.arange(0, TILE_K)[None, :] < K)
            values = tl.load(inputs + first_k, mask=inside, other=0).to(OPERAND)
            if TILE_M > 1:
                weights = weights.T if TRANSPOSE else weights
                sums = tl.dot(values, weights, sums, input_precision=PRECISION)
            elif TRANSPOSE:
                sums += tl.sum(weights * values, axis=1)[None, :]
            else:
                sums += tl.sum(weights * values.T, axis=0)[None, :]
        if bias is not None:
            sums += tl.load(bias + expert * N + n, mask=n < N).to(tl.float32)[None, :]
    store_rounded(out + pair * N + n[None, :], sums, (m < left)[:, None] & (n < N)[None, :])


@triton.jit
def _load_weights(
    tensors: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    DECODER: tl.constexpr,
    RUN: tl.constexpr,
    RUN_SHIFT: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """Return the values of `rows`, from the column `first` on. Those outside are zero."""
    codes, absmax, nested_absmax, nested_code, nested_offset = tensors
    EVEN: tl.constexpr = COLUMNS % WIDTH == 0
    if DECODER is None:
        k = first + tl.arange(0, WIDTH)[None, :]
        values = tl.load(codes + rows * COLUMNS + k, mask=wanted & (EVEN | (k < COLUMNS)), other=0)
        if absmax is not None:
            values = values * (tl.load(absmax + rows, mask=wanted, other=0) / 127)
    else:
        byte = tl.multiple_of(first // 2, WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
        inside = wanted & (EVEN | (byte < COLUMNS // 2))
        pairs = tl.load(codes + rows * (COLUMNS // 2) + byte, mask=inside, other=0)
        runs = first // RUN + tl.arange(0, WIDTH // RUN)[None, :]
        blocks = (rows * (COLUMNS // RUN) + runs) >> RUN_SHIFT
        inside = wanted & (EVEN | (runs < COLUMNS // RUN))
        scales = load_scales(
            absmax, nested_absmax, nested_code, nested_offset, blocks, inside, GROUP_SHIFT
        )
        levels = decode_bytes(pairs, DECODER, OPERAND).reshape(rows.shape[0], WIDTH // RUN, RUN)
        values = levels * tl.where(inside, scales, 0.0).to(OPERAND)[:, :, None]
    return values.to(OPERAND).reshape(rows.shape[0], WIDTH)
