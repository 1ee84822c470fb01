"""Joining LoRA adapters into one, and splitting its gradients, in one launch each."""

import itertools
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import store_rounded
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.plan import Operand, Plan
from nybble.formats.scales import block_count

_VALUES = 2048


@triton.jit
def _copy_adapters(
    downs: tl.tuple,
    ups: tl.tuple,
    scales: tl.tuple,
    down: tl.tensor,
    up: tl.tensor,
    PLACES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    JOINS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A program has the same flat indices of the joined A and B.

    `PLACES` has four numbers for each adapter: its first rank, its ranks, its first output and its
    outputs.
    """
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    in_down, in_up = at < RANK * INPUTS, at < OUTPUTS * RANK
    a = tl.zeros((VALUES,), tl.float32) if JOINS else tl.load(down + at, in_down).to(tl.float32)
    b = tl.zeros((VALUES,), tl.float32) if JOINS else tl.load(up + at, in_up).to(tl.float32)
    for i in tl.static_range(len(downs)):
        own = at - PLACES[4 * i] * INPUTS
        has_a = (own >= 0) & (own < PLACES[4 * i + 1] * INPUTS)
        row, column = at // RANK - PLACES[4 * i + 2], at % RANK - PLACES[4 * i]
        has_b = (
            (row >= 0) & (row < PLACES[4 * i + 3]) & (column >= 0) & (column < PLACES[4 * i + 1])
        )
        own_b = ups[i] + row * PLACES[4 * i + 1] + column
        if JOINS:
            a += tl.load(downs[i] + own, has_a, other=0).to(tl.float32)
            b = tl.where(has_b, tl.load(own_b, has_b, other=0).to(tl.float32) * scales[i], b)
        else:
            store_rounded(downs[i] + own, a, has_a)
            store_rounded(own_b, b * scales[i], has_b)
    if JOINS:
        store_rounded(down + at, a, in_down)
        store_rounded(up + at, b, in_up)


def _copy(
    plan: Plan, downs: Any, ups: Any, starts: Any, scales: Any, both: Sequence[Operand], joins: bool
) -> None:
    (down, up), (heights, ranks) = both, zip(*(item.shape for item in ups), strict=True)
    places = zip(itertools.accumulate(ranks, initial=0), ranks, starts, heights, strict=False)
    step = launch(
        plan,
        _copy_adapters,
        block_count(max(down.numel(), up.numel()), _VALUES),
        *(tuple(downs), tuple(ups), tuple(map(float, scales)), down, up),
        PLACES=tuple(itertools.chain(*places)),
        INPUTS=down.shape[1],
        OUTPUTS=up.shape[0],
        RANK=up.shape[1],
        JOINS=joins,
        VALUES=_VALUES,
        num_warps=8,
    )
    plan.main.append(step)


def join_adapters(plan: Plan, downs: Any, ups: Any, starts: Any, scales: Any, *rest: Any) -> None:
    _copy(plan, downs, ups, starts, scales, rest[-2:], True)


def split_adapters(plan: Plan, down: Operand, up: Operand, ranks: Any, *rest: Any) -> None:
    _, starts, scales, _, *outs = rest
    _copy(plan, outs[: len(ranks)], outs[len(ranks) :], starts, scales, (down, up), False)


PLANNERS = (join_adapters, split_adapters)
