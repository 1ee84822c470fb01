"""Choosing the experts of a few tokens, and adding up their results.

Only the latency of these kernels counts. Unlike cuBLAS, each starts while the one before it runs.
"""

from typing import Any

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import store_rounded
from nybble.backends.gpu.runtime.hopper import (
    early_launch,
    let_next_kernel_start,
    wait_for_previous_kernel,
)
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan
from nybble.formats.scales import block_count

_STEP, _VALUES = 2048, 256


@triton.jit
def _logits(
    x: tl.tensor,
    router: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is the token, and the expert."""
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    token, expert = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    sums = tl.zeros((STEP,), tl.float32)
    for first in tl.static_range(0, SIZE, STEP):
        k = first + tl.arange(0, STEP)
        weights = tl.load(router + expert * SIZE + k, k < SIZE, 0).to(tl.float32)
        sums += tl.load(x + token * SIZE + k, k < SIZE, 0).to(tl.float32) * weights
    logit = tl.sum(sums) if bias is None else tl.sum(sums) + tl.load(bias + expert).to(tl.float32)
    store_rounded(logits + token * tl.num_programs(1) + expert, logit, None)


@triton.jit
def _route(
    logits: tl.tensor,
    choices: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    AMONG_CHOSEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(EXPERTS))
    scores = tl.load(logits + token * EXPERTS + each, each < EXPERTS, -float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    # Integers that order as the scores do, and are all above `TAKEN`.
    TAKEN: tl.constexpr = -(2**31)
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(each < EXPERTS, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), TAKEN)
    rank = tl.full(each.shape, CHOSEN, tl.int32)
    for turn in tl.static_range(CHOSEN):
        is_best = each == tl.min(tl.where(keys == tl.max(keys), each, EXPERTS))
        keys, rank = tl.where(is_best, TAKEN, keys), tl.where(is_best, turn, rank)
    total = tl.sum(weights * (rank < CHOSEN) if AMONG_CHOSEN else weights)
    tl.store(choices + token * CHOSEN + rank, each, mask=rank < CHOSEN)
    store_rounded(shares + token * CHOSEN + rank, weights / total, rank < CHOSEN)


def route(plan: Plan, x: Operand, router: Operand, bias: Operand | None, *rest: Any) -> None:
    (chosen, among_chosen, *outs), (tokens, size), experts = rest, x.shape, router.shape[0]
    logits, early = plan.temporary((tokens, experts), x.dtype), early_launch(target_of(plan.device))
    settings = {"SIZE": size, "STEP": _STEP, "num_warps": 8} | early
    plan.prologue.append(
        launch(plan, _logits, (tokens, experts, 1), x, router, bias, logits, **settings)
    )
    settings = {"EXPERTS": experts, "CHOSEN": chosen, "AMONG_CHOSEN": among_chosen, "num_warps": 1}
    plan.main.append(launch(plan, _route, tokens, logits, *outs, **settings | early))


@triton.jit
def _add_experts(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    SIZE: tl.constexpr,
    VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    token, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    total = tl.zeros((VALUES,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        share = tl.load(shares + pair).to(tl.float32)
        total += share * tl.load(results + pair * SIZE + k, k < SIZE, 0).to(tl.float32)
    store_rounded(out + token * SIZE + k, total, k < SIZE)


def add_experts(plan: Plan, results: Operand, shares: Operand, out: Operand) -> None:
    (tokens, chosen, size), early = results.shape, early_launch(target_of(plan.device))
    grid, settings = (tokens, block_count(size, _VALUES), 1), {"CHOSEN": chosen, "SIZE": size}
    settings |= {"VALUES": _VALUES, "num_warps": 1} | early
    plan.main.append(launch(plan, _add_experts, grid, results, shares, out, **settings))
