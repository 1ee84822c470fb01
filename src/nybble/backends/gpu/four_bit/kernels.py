"""out[m, n] = sum over k of x[m, k] * W[n, k] + bias[n], for a packed 4-bit W: the kernels.

W is the left operand of the tensor cores, so it goes from packed bytes to operand registers with
no decoded copy. A run is 64 (or 32) weights of a row that share a scale. Axis 0 of the grid is the
output tile, and axis 1 the share of K.
"""

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import load_scales, store_rounded
from nybble.backends.gpu.four_bit.halves import halved_rows
from nybble.backends.gpu.four_bit.nibbles import decode_bytes, decode_words, is_ptx
from nybble.backends.gpu.runtime.hopper import wait_for
from nybble.backends.gpu.runtime.split_sum import peek_counter, sum_splits


@triton.jit
def _locate(
    batch: tl.tensor, N: tl.constexpr, K: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this tile's first row of x, its outputs, and the rows of W to read for them."""
    INDEX: tl.constexpr = tl.int32 if (N + 1024) * (K + 1024) < 2**31 else tl.int64
    # Neighbouring programs share their weights, which then come from the L2 cache.
    batch_tiles = tl.cdiv(batch, TILE_M)
    first_m = (tl.program_id(0) % batch_tiles).to(INDEX) * TILE_M
    n = (tl.program_id(0) // batch_tiles).to(INDEX) * TILE_N + tl.arange(0, TILE_N)
    return first_m, n, n if N % TILE_N == 0 else tl.minimum(n, N - 1)


@triton.jit
def _finish(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    seen: tl.tensor,
    stamp: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    batch: tl.tensor,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    is_last, total = sum_splits(sums, workspace, seen, stamp, SPLITS)
    if is_last:
        if bias is not None:
            total += tl.load(bias + n, mask=n < N).to(tl.float32)[:, None]
        inside = (n < N)[:, None] & (m < batch)[None, :]
        store_rounded(out + m[None, :] * N + n[:, None], total, inside)


@triton.jit(do_not_specialize=["batch", "stamp"])
def narrow_matmul(
    packed: tl.tensor,
    x: tl.tensor,
    absmax: tl.tensor,
    nested_absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_offset: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    batch: tl.tensor,
    stamp: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    RUN: tl.constexpr,
    RUN_SHIFT: tl.constexpr,
    DECODER: tl.constexpr,
    OPERAND: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    RUNS: tl.constexpr,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUP_SHIFT: tl.constexpr,
    PRECISION: tl.constexpr,
    X_IS_DESCRIPTOR: tl.constexpr,
) -> None:
    """For small batches: multiplies the bare table values, and scales the few sums in float32.

    The runs of a step are the batch of a batched product, which deals them out to the warps.
    """
    ROW_RUNS: tl.constexpr = K // RUN
    EVEN: tl.constexpr = STEPS * RUNS * SPLITS == ROW_RUNS
    first_m, n, rows = _locate(batch, N, K, TILE_M, TILE_N)
    m = first_m + tl.arange(0, TILE_M)
    seen = peek_counter(workspace, SPLITS, TILE_M * TILE_N)
    first_run = tl.program_id(1).to(n.dtype) * (STEPS * RUNS)
    row_starts = rows[None, :] * ROW_RUNS

    # Triton does not prefetch loads this small, so scales are read two steps ahead by hand, and
    # decoded one step ahead.
    runs = first_run + tl.arange(0, RUNS)[:, None]
    blocks = (row_starts + runs) >> RUN_SHIFT
    scales = load_scales(
        absmax, nested_absmax, nested_code, nested_offset, blocks, runs < ROW_RUNS, GROUP_SHIFT
    )
    blocks = (row_starts + runs + RUNS) >> RUN_SHIFT
    stored = tl.load(absmax + blocks, mask=runs + RUNS < ROW_RUNS, other=0)
    offset = 0.0 if nested_offset is None else tl.load(nested_offset)

    sums = tl.zeros((RUNS, TILE_N, TILE_M), tl.float32)
    for step in range(STEPS):
        run = first_run + step * RUNS
        runs = run + tl.arange(0, RUNS)[:, None]
        # Loaded by whole rows and reshaped after: a load of that shape would not be contiguous.
        byte = run * (RUN // 2) + tl.arange(0, RUNS * RUN // 2)[None, :]
        pairs = tl.load(packed + rows[:, None] * (K // 2) + byte, EVEN | (byte < K // 2), other=0)
        pairs = pairs.reshape(TILE_N, RUNS, RUN // 2).permute(1, 0, 2)

        unit, group = stored, 1.0
        if nested_absmax is not None:
            groups = (row_starts + runs + RUNS) >> (RUN_SHIFT + GROUP_SHIFT)
            group = tl.load(nested_absmax + groups, mask=runs + RUNS < ROW_RUNS, other=0)
            unit = tl.load(nested_code + stored.to(tl.int32))
        blocks = (row_starts + runs + 2 * RUNS) >> RUN_SHIFT
        stored = tl.load(absmax + blocks, mask=runs + 2 * RUNS < ROW_RUNS, other=0)

        if X_IS_DESCRIPTOR:
            inputs = x.load([run.to(tl.int32), first_m.to(tl.int32), 0]).permute(0, 2, 1)
        else:
            k = (runs * RUN + tl.arange(0, RUN)[None, :])[:, :, None]
            inside = (EVEN | (runs < ROW_RUNS))[:, :, None] & (m < batch)[None, None, :]
            inputs = tl.load(x + m[None, None, :] * K + k, mask=inside, other=0)
        weights = decode_bytes(pairs, DECODER, OPERAND).reshape(RUNS, TILE_N, RUN)
        sums += tl.dot(weights, inputs.to(OPERAND), input_precision=PRECISION) * scales[:, :, None]
        scales = unit * group + offset

    _finish(tl.sum(sums, axis=0), bias, out, workspace, seen, stamp, m, n, batch, N, SPLITS)


@triton.jit(do_not_specialize=["batch", "stamp"])
def wide_matmul(
    packed: tl.tensor,
    x: tl.tensor_descriptor,
    absmax: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    workspace: tl.tensor,
    batch: tl.tensor,
    stamp: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    RUN: tl.constexpr,
    RUN_SHIFT: tl.constexpr,
    DECODER: tl.constexpr,
    OPERAND: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    RUNS: tl.constexpr,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
    PRECISION: tl.constexpr,
    HALVED: tl.constexpr,
) -> None:
    """For middling batches, which have more sums than weights: scales the weights, in 16 bits."""
    ROW_RUNS: tl.constexpr = K // RUN
    EVEN: tl.constexpr = STEPS * RUNS * SPLITS == ROW_RUNS
    first_m, n, rows = _locate(batch, N, K, TILE_M, TILE_N)
    seen = peek_counter(workspace, SPLITS, TILE_M * TILE_N)
    m = first_m + tl.arange(0, TILE_M)
    if HALVED:
        first_m, m = halved_rows(first_m, tl.arange(0, TILE_M), batch, TILE_M)
    first_run = tl.program_id(1) * (STEPS * RUNS)
    row_words = packed.to(tl.pointer_type(tl.uint64)) + rows[:, None] * (K // 16)

    # Triton decodes in the product's own layout only if every operand of the decoding comes from
    # a load. This one reads nothing, and gives its `other`.
    lane = tl.arange(0, 4)[None, None, None, :]
    lane = tl.load(packed.to(tl.pointer_type(tl.int32)) + 0 * lane, 0 * lane > batch, other=lane)

    sums = tl.zeros((TILE_N, TILE_M), tl.float32)
    for step in range(STEPS):
        run = first_run + step * RUNS
        runs = run + tl.arange(0, RUNS)[None, :]
        word = run * (RUN // 16) + tl.arange(0, RUNS * RUN // 16)[None, :]
        words = tl.load(row_words + word, mask=EVEN | (word < K // 16), other=0)
        blocks = (rows[:, None] * ROW_RUNS + runs) >> RUN_SHIFT
        scales = tl.load(absmax + blocks, mask=EVEN | (runs < ROW_RUNS), other=0)
        if HALVED:
            inputs = x.load([0, first_m.to(tl.int32), run * RUN]).reshape(TILE_M, RUNS * RUN)
        else:
            inputs = x.load([first_m.to(tl.int32), run * RUN])
        inputs = inputs.T.to(OPERAND)
        words = words.reshape(TILE_N, RUNS, RUN // 16, 1)
        weights = decode_words(words, lane, scales[:, :, None, None], DECODER, OPERAND)
        weights = weights.reshape(TILE_N, RUNS * RUN)
        sums = wait_for(tl.dot(weights, inputs, sums, input_precision=PRECISION), is_ptx(DECODER))

    _finish(sums, bias, out, workspace, seen, stamp, m, n, batch, N, SPLITS)
