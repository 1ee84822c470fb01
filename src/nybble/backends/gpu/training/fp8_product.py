"""out[m, n] = steps[m] * scales[n] * sum over k of x[m, k] * W[n, k], for two matrices of FP8.

A call of the vendor's product keeps the host busy for as long as a few thousand rows take the GPU.
"""

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import store_rounded
from nybble.backends.gpu.int8.kernels import tile_origin
from nybble.backends.gpu.runtime.launch import ROW_MULTIPLE, launch
from nybble.backends.gpu.runtime.target import Target
from nybble.backends.plan import Operand, Plan
from nybble.formats.scales import block_count

_MAX_BATCH = 3072
_BATCH, _ROWS, _STEP = 128, 256, 128


@triton.jit(do_not_specialize=["M"])
def _multiply_fp8(
    x: tl.tensor,
    steps: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first_m, first_n = tile_origin(tl.program_id(0), M, N, TILE_M, TILE_N)
    m, n = first_m.to(tl.int64) + tl.arange(0, TILE_M), first_n + tl.arange(0, TILE_N)
    inputs, rows, k = tl.minimum(m, M - 1), tl.minimum(n, N - 1).to(tl.int64), tl.arange(0, STEP)
    left = x.to(tl.pointer_type(tl.float8e4nv)) + inputs[:, None] * K + k[None, :]
    right = codes.to(tl.pointer_type(tl.float8e4nv)) + rows[None, :] * K + k[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for first in range(0, K, STEP):
        sums = tl.dot(tl.load(left + first), tl.load(right + first), sums)
    sums *= tl.load(steps + inputs)[:, None]
    if scales is not None:
        sums *= tl.load(scales + rows)[None, :]
    store_rounded(out + m[:, None] * N + n[None, :], sums, (m < M)[:, None] & (n < N)[None, :])


def pays(target: Target, batch: int, codes: Operand) -> bool:
    fits = codes.shape[1] % _STEP == codes.data_ptr() % ROW_MULTIPLE == 0
    return target.is_hopper and fits and batch <= _MAX_BATCH


def multiply(plan: Plan, x: Operand, steps: Operand, codes: Operand, *rest: Operand | None) -> None:
    """`rest` are the scales or None, and the output."""
    (batch, columns), rows = x.shape, codes.shape[0]
    settings = {"TILE_M": _BATCH, "TILE_N": _ROWS, "STEP": _STEP, "num_warps": 8, "num_stages": 4}
    programs = block_count(batch, _BATCH) * block_count(rows, _ROWS)
    operands = x, steps, codes, *rest, batch
    plan.main.append(
        launch(plan, _multiply_fp8, programs, *operands, N=rows, K=columns, **settings)
    )
