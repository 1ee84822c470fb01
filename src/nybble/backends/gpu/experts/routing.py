"""Choosing each token's experts, in one launch that starts while the router's product runs."""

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


def route(plan: Plan, logits: Operand, chosen: int, among_chosen: bool, *outs: Operand) -> None:
    settings = {"EXPERTS": logits.shape[1], "CHOSEN": chosen, "AMONG_CHOSEN": among_chosen}
    settings |= {"num_warps": 1} | early_launch(target_of(plan.device))
    plan.main.append(launch(plan, _route, logits.shape[0], logits, *outs, **settings))
