"""`int8_kernels.matmul` for large batches on Hopper, in Gluon.

Triton waits for each step of an integer product before it starts the next. Here one warp streams
operands into a ring of shared memory, tile after tile, while the others keep the tensor cores busy.
The outlier columns follow a tile's codes through the same ring, as floats.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nybble.backends.gpu.int8.kernels import tile_origin
from nybble.backends.gpu.runtime.hopper import let_next_kernel_start, wait_for_previous_kernel
from nybble.internals.triton import gluon_loads, gluon_reinterpret

(_load_tile, _), _reinterpret = gluon_loads(), gluon_reinterpret()
_STEP_BYTES, FLOAT_STEP = gl.constexpr(128), gl.constexpr(64)


@gluon.jit
def _wait(barriers: gl.shared_memory_descriptor, turn: gl.tensor, FLIP: gl.constexpr) -> gl.tensor:
    """Wait for the slot of the ring that serves this turn, and return its index."""
    slot = turn % barriers.shape[0]
    mbarrier.wait(barriers.index(slot), (turn // barriers.shape[0] & 1) ^ FLIP)
    return slot


@gluon.jit
def _holding(
    slot: gl.shared_memory_descriptor, x: tma.tensor_descriptor
) -> gl.shared_memory_descriptor:
    return _reinterpret(slot, x.dtype, x.block_type.shape, x.layout)


@gluon.jit
def _request(
    ring: gl.tuple,
    turn: gl.tensor,
    weight: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    first_m: gl.tensor,
    first_n: gl.tensor,
    k: gl.tensor,
) -> None:
    weights, inputs, filled, emptied = ring
    slot = _wait(emptied, turn, 1)
    arrival = filled.index(slot)
    mbarrier.expect(arrival, weight.block_type.nbytes + x.block_type.nbytes)
    _load_tile(weight, [first_n, k], arrival, weights.index(slot))
    _load_tile(x, [first_m, k], arrival, _holding(inputs.index(slot), x))


@gluon.jit
def _float_depth(columns: gl.tensor, K: gl.tensor, room: gl.tensor) -> gl.tensor:
    """Wait for the outliers, and return how many columns of `rest` count.

    Each tile asks anew: Triton 3.6 loses a value that a loop carries only to bound an inner one.
    """
    wait_for_previous_kernel(True)
    count = gl.load(columns + K, volatile=True)
    return gl.where(count <= room, count, K)


@gluon.jit
def _stream(
    ring: gl.tuple,
    sizes: gl.tuple,
    columns: gl.tensor,
    codes: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    rest: tma.tensor_descriptor,
    gathered: tma.tensor_descriptor,
) -> None:
    M, N, K, room, tiles = sizes
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first_m, first_n = tile_origin(tile, M, N, ring[1].shape[1], ring[0].shape[1])
        for k in range(0, K, _STEP_BYTES):
            _request(ring, turn, weight, codes, first_m, first_n, k)
            turn += 1
        if rest is not None:
            depth = _float_depth(columns, K, room)
            for k in range(0, depth, FLOAT_STEP):
                if depth == K:
                    _request(ring, turn, weight, rest, first_m, first_n, k)
                else:
                    _request(ring, turn, gathered, rest, first_m, first_n, k)
                turn += 1


@gluon.jit
def _add_codes(
    sums: gl.tensor, ring: gl.tuple, turn: gl.tensor, K: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    weights, inputs, filled, emptied = ring
    for k in range(0, K, _STEP_BYTES):
        slot = _wait(filled, turn, 0)
        right = inputs.index(slot).permute((1, 0))
        pending = hopper.warpgroup_mma(weights.index(slot), right, sums, is_async=True)
        sums = hopper.warpgroup_mma_wait(1, deps=[pending])
        # Gluon puts a barrier before this, so every warp is done with the step before.
        mbarrier.arrive(emptied.index((turn - 1) % emptied.shape[0]), pred=k > 0)
        turn += 1
    sums = hopper.warpgroup_mma_wait(deps=[sums])
    mbarrier.arrive(emptied.index((turn - 1) % emptied.shape[0]))
    return sums, turn


@gluon.jit
def _add_floats(
    sums: gl.tensor, ring: gl.tuple, turn: gl.tensor, depth: gl.tensor, rest: tma.tensor_descriptor
) -> tuple[gl.tensor, gl.tensor]:
    weights, inputs, filled, emptied = ring
    for _ in range(0, depth, FLOAT_STEP):
        slot = _wait(filled, turn, 0)
        stored = weights.index(slot).slice(0, FLOAT_STEP, 1)
        left = stored.load(gl.DotOperandLayout(0, sums.type.layout, 2)).to(rest.dtype)
        right = _holding(inputs.index(slot), rest).permute((1, 0))
        pending = hopper.warpgroup_mma(left, right, sums, is_async=True)
        sums, left = hopper.warpgroup_mma_wait(deps=[pending, left])
        mbarrier.arrive(emptied.index(slot))
        turn += 1
    return sums, turn


@gluon.jit
def _multiply(
    ring: gl.tuple,
    sizes: gl.tuple,
    columns: gl.tensor,
    rest: tma.tensor_descriptor,
    out: gl.tensor,
    absmax: gl.tensor,
    row_scales: gl.tensor,
    bias: gl.tensor,
) -> None:
    M, N, K, room, tiles = sizes
    TILE_M: gl.constexpr = ring[1].shape[1]
    TILE_N: gl.constexpr = ring[0].shape[1]
    WARPS: gl.constexpr = gl.num_warps()
    # Triton has no integer instruction as wide as the tile.
    INTEGERS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, 128, 32])
    FLOATS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, TILE_M, 16])
    SPREAD: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    BY_ROW: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, WARPS], [0, 1])
    # For 32-bit results, which there is no room to move between warps.
    BY_WARP: gl.constexpr = gl.BlockedLayout([4, 1], [4, 8], [WARPS, 1], [0, 1])
    STORED: gl.constexpr = BY_WARP if absmax is None else BY_ROW
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first_m, first_n = tile_origin(tile, M, N, TILE_M, TILE_N)
        # Asked for early, so that nothing waits for them at the end.
        rows = gl.minimum(first_n + gl.arange(0, TILE_N, gl.SliceLayout(1, FLOATS)), N - 1)
        if absmax is not None:
            largest = gl.load(absmax + gl.minimum(first_m + gl.arange(0, TILE_M, SPREAD), M - 1))
            scales = gl.load(row_scales + rows)
        if bias is not None:
            offsets = gl.load(bias + rows)

        sums, turn = _add_codes(gl.zeros([TILE_N, TILE_M], gl.int32, INTEGERS), ring, turn, K)
        if rest is not None:
            depth = _float_depth(columns, K, room)
        if absmax is not None:
            sums = gl.convert_layout(sums, FLOATS, assert_trivial=True).to(gl.float32)
            sums *= gl.convert_layout(largest / 127, gl.SliceLayout(0, FLOATS))[None, :]
            if rest is not None:
                sums, turn = _add_floats(sums, ring, turn, depth, rest)
            sums *= (scales / 127)[:, None]
        if bias is not None:
            sums += offsets.to(gl.float32)[:, None]
        rounded = gl.convert_layout(sums.to(out.dtype.element_ty), STORED)
        m = (first_m + gl.arange(0, TILE_M, gl.SliceLayout(0, STORED)))[None, :]
        n = (first_n + gl.arange(0, TILE_N, gl.SliceLayout(1, STORED)))[:, None]
        gl.store(out + m.to(gl.int64) * N + n, rounded, (m < M) & (n < N))


@gluon.jit(do_not_specialize=["M"])
def streamed_matmul(
    codes: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    rest: tma.tensor_descriptor,
    gathered: tma.tensor_descriptor,
    out: gl.tensor,
    absmax: gl.tensor,
    row_scales: gl.tensor,
    bias: gl.tensor,
    marks: gl.tensor,
    columns: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    room: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    """One program a multiprocessor. `rest` must be padded with zeros to a whole `FLOAT_STEP`."""
    TILE_M: gl.constexpr = codes.block_type.shape[0]
    TILE_N: gl.constexpr = weight.block_type.shape[0]
    ring = (
        gl.allocate_shared_memory(gl.int8, [STAGES, TILE_N, _STEP_BYTES], weight.layout),
        gl.allocate_shared_memory(gl.int8, [STAGES, TILE_M, _STEP_BYTES], codes.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(STAGES):
        mbarrier.init(ring[2].index(slot), count=1)
        mbarrier.init(ring[3].index(slot), count=1)

    let_next_kernel_start(True)
    if marks is None:  # the kernel before this one is then the one that writes the codes
        wait_for_previous_kernel(True)
    sizes = M, N, K, room, gl.cdiv(M, TILE_M) * gl.cdiv(N, TILE_N)
    gl.warp_specialize(
        [
            (_multiply, (ring, sizes, columns, rest, out, absmax, row_scales, bias)),
            (_stream, (ring, sizes, columns, codes, weight, rest, gathered)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[40],
    )
    if marks is not None:
        for first in range(gl.program_id(0) * 256, K, gl.num_programs(0) * 256):
            k = first + gl.arange(0, 256, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
            gl.store(marks + k, 0, k < K)
