"""`wide_matmul` for Hopper, in Gluon: decodes one run while the tensor cores multiply the last.

Triton cannot keep an operand in registers from one turn of a loop to the next. Runs must be 64
weights long, and K a whole number of them for each split.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from nybble.backends.gpu.four_bit.halves import halved_rows
from nybble.backends.gpu.four_bit.nibbles import decode_words
from nybble.backends.gpu.runtime.split_sum import peek_counter, sum_splits_at
from nybble.internals.triton import gluon_loads

_load_tile, _load_each = gluon_loads()


@triton.constexpr_function
def _decoding_layout(warps: int) -> gl.DistributedLinearLayout:
    """For [row, run, word, lane of a quad]: a thread has the rows that its operand needs."""
    by_row = [[1 << bit, 0, 0, 0] for bit in range(3 + warps.bit_length())]
    registers = [by_row[3], [0, 0, 1, 0], [0, 0, 2, 0]]
    lanes = [[0, 0, 0, 1], [0, 0, 0, 2], *by_row[:3]]
    return gl.DistributedLinearLayout(registers, lanes, by_row[4:], [], [16 * warps, 1, 4, 4])


@gluon.jit
def _request(
    sources: gl.tuple,
    rings: gl.tuple,
    step: gl.tensor,
    STEPS: gl.constexpr,
    RUN_SHIFT: gl.constexpr,
) -> None:
    x, first_m, words, absmax, row_starts = sources
    inputs, stored_words, stored_scales, arrived = rings
    slot, wanted = step % inputs.shape[0], step < STEPS
    run = gl.program_id(1) * STEPS + gl.minimum(step, STEPS - 1)
    mbarrier.expect(arrived.index(slot), x.block_type.nbytes, wanted)
    _load_tile(x, [0, first_m, run * 64], arrived.index(slot), inputs.index(slot), wanted)
    _load_each(stored_words.index(slot), words + run * 4)
    scales = absmax + ((row_starts + run) >> RUN_SHIFT)
    _load_each(stored_scales.index(slot), scales)
    async_copy.commit_group()


@gluon.jit
def _decode(
    rings: gl.tuple, step: gl.tensor, DECODER: gl.constexpr, LEFT: gl.constexpr
) -> gl.tensor:
    inputs, stored_words, stored_scales, _ = rings
    slot = step % inputs.shape[0]
    ROWS: gl.constexpr = stored_scales.shape[1]
    LAYOUT: gl.constexpr = _decoding_layout(gl.num_warps())
    WORDS: gl.constexpr = gl.SliceLayout(3, LAYOUT)
    words = stored_words.index(slot).reshape([ROWS, 1, 4]).load(WORDS)[:, :, :, None]
    scales = stored_scales.index(slot).load(gl.SliceLayout(2, WORDS))[:, :, None][:, :, :, None]
    lane = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))))
    lane = lane[None, :][:, None, :][:, :, None, :]
    weights = decode_words(words, lane, scales, DECODER, inputs.dtype).reshape(ROWS, 64)
    return gl.convert_layout(weights, LEFT, assert_trivial=True)


@gluon.jit
def _rows(first_n: gl.tensor, N: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the rows of W to read for this tile, as a column."""
    rows = first_n + gl.arange(0, 16 * gl.num_warps(), gl.SliceLayout(1, LAYOUT))
    return gl.minimum(rows, N - 1)[:, None]


@gluon.jit(do_not_specialize=["batch", "stamp"])
def overlapped_matmul(
    packed: gl.tensor,
    x: tma.tensor_descriptor,
    absmax: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    workspace: gl.tensor,
    batch: gl.tensor,
    stamp: gl.tensor,
    N: gl.constexpr,
    K: gl.constexpr,
    RUN_SHIFT: gl.constexpr,
    DECODER: gl.constexpr,
    TILE_M: gl.constexpr,
    TILE_N: gl.constexpr,
    STEPS: gl.constexpr,
    SPLITS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, TILE_M, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    WORDS: gl.constexpr = gl.BlockedLayout([1, 2], [16, 2], [WARPS, 1], [1, 0])
    SCALES: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [WARPS, 1], [1, 0])
    BY_ROW: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, WARPS], [0, 1])
    batch_tiles = gl.cdiv(batch, TILE_M)
    places = gl.arange(0, TILE_M, gl.SliceLayout(0, BY_ROW))[None, :]
    first_m, out_m = halved_rows(gl.program_id(0) % batch_tiles * TILE_M, places, batch, TILE_M)
    first_n = (gl.program_id(0) // batch_tiles).to(gl.int64) * TILE_N
    seen = peek_counter(workspace, SPLITS, TILE_M * TILE_N)
    words = packed.to(gl.pointer_type(gl.uint64)) + _rows(first_n, N, WORDS) * (K // 16)
    words += gl.arange(0, 4, gl.SliceLayout(0, WORDS))[None, :]
    sources = x, first_m, words, absmax, _rows(first_n, N, SCALES) * (K // 64)

    arrived = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    inputs = gl.allocate_shared_memory(x.dtype, [STAGES, 2, TILE_M // 2, 64], x.layout)
    rings = (
        inputs,
        gl.allocate_shared_memory(gl.uint64, [STAGES, TILE_N, 4], gl.NVMMASharedLayout(32, 64)),
        gl.allocate_shared_memory(
            gl.float32, [STAGES, TILE_N, 1], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        ),
        arrived,
    )
    for slot in gl.static_range(STAGES):
        mbarrier.init(arrived.index(slot), count=1)
    for step in gl.static_range(STAGES - 1):
        _request(sources, rings, step, STEPS, RUN_SHIFT)

    async_copy.wait_group(STAGES - 2)
    weights = _decode(rings, 0, DECODER, LEFT)
    sums = gl.zeros([TILE_N, TILE_M], gl.float32, SUMS)
    for step in range(STEPS):
        mbarrier.wait(arrived.index(step % STAGES), step // STAGES & 1)
        right = inputs.index(step % STAGES).reshape([TILE_M, 64]).permute((1, 0))
        pending = hopper.warpgroup_mma(weights, right, sums, is_async=True)
        # Gluon follows this with a barrier, so every warp is done with the slot that is refilled.
        async_copy.wait_group(STAGES - 3)
        _request(sources, rings, step + STAGES - 1, STEPS, RUN_SHIFT)
        following = _decode(rings, step + 1, DECODER, LEFT)
        sums, _ = hopper.warpgroup_mma_wait(deps=[pending, weights])
        weights = following
    async_copy.wait_group(0)
    for slot in gl.static_range(STAGES):
        mbarrier.invalidate(arrived.index(slot))

    n = gl.arange(0, TILE_N, gl.SliceLayout(1, SUMS))[:, None]
    m = gl.arange(0, TILE_M, gl.SliceLayout(0, SUMS))[None, :]
    # A warp's store of a pair of sums from each lane is then contiguous.
    places = m // 8 * (8 * TILE_N) + n * 8 + m % 8
    is_last, total = sum_splits_at(places, sums, workspace, seen, stamp, SPLITS)
    if is_last:
        if bias is not None:
            total += gl.load(bias + _rows(first_n, N, SUMS)).to(gl.float32)
        out_n = (first_n + gl.arange(0, TILE_N, gl.SliceLayout(1, BY_ROW)))[:, None]
        rounded = gl.convert_layout(total.to(x.dtype), BY_ROW)
        gl.store(out + out_m.to(gl.int64) * N + out_n, rounded, out_n < N)
