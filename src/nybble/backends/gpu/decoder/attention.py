"""Attention of one token a row: out = softmax(scale * q @ K.T) @ V, over the filled places.

One token has too few heads to fill a GPU, so the places are dealt out to several programs. Each
leaves its weighted sum, its largest score and the sum of its weights, and a second kernel joins
them in a fixed order. The shares follow `lengths` on the device, so one graph serves every length.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import store_rounded
from nybble.backends.gpu.decoder.between import rotated, store_in_cache
from nybble.backends.gpu.runtime.hopper import (
    early_launch,
    let_next_kernel_start,
    wait_for_previous_kernel,
)
from nybble.backends.gpu.runtime.launch import float_operands, launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan

# Programs that fill a multiprocessor, bytes of keys in one step, and steps in flight. Hopper's are
# measured on an H100; the others fit in 64 KiB of shared memory.
HOPPER_TILE, OTHER_TILE = (1, 32768, 3), (2, 8192, 2)
_MAX_SPLITS = 64


@triton.jit(do_not_specialize=["capacity", "window"])
def _attend_to_share(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    lengths: tl.tensor,
    turning: tl.tuple,
    sums: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    capacity: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    STEP: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is the key head of a row, and the share of its places.

    With `PAIRS`, `queries` also holds the new keys and values, and `turning` the rotations, the two
    norms' weights, their eps and their offset. Whoever has the last place then fills it first.
    """
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    key_head, splits = tl.program_id(0).to(tl.int64), tl.num_programs(1)
    member, k = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED)[None, :]
    heads, wanted = key_head * GROUP + member, (member < GROUP)[:, None] & (k < SIZE)
    row = key_head // KEY_HEADS
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0) + 1, capacity)
    start = tl.maximum(length - window, 0)
    share = tl.cdiv(length - start, STEP * splits) * STEP
    start += tl.program_id(1) * share
    end = tl.minimum(start + share, length)

    if PAIRS == 0:
        query = tl.load(queries + heads[:, None] * SIZE + k, mask=wanted, other=0)
    else:
        angles = turning[0] + (length - 1).to(tl.int64) * (2 * PAIRS)
        queries += row * (2 * KEY_HEADS * SIZE)
        own, is_member = queries + heads[:, None] * SIZE, (member < GROUP)[:, None]
        query = rotated(
            own, is_member, angles, turning[1], turning[3], turning[4], SIZE, PADDED, PAIRS
        )
        if (start < length) & (end == length):
            new = queries + ((row + 1) * (KEY_HEADS * GROUP) + key_head % KEY_HEADS) * SIZE
            store_in_cache(
                (new, new + KEY_HEADS * SIZE),
                (keys, values, scales),
                key_head * capacity + length - 1,
                angles,
                turning[2],
                turning[3],
                turning[4],
                SIZE,
                PADDED,
                PAIRS,
            )
        tl.debug_barrier()
    query = query.to(OPERAND)

    largest = tl.full((PADDED_GROUP,), -1e30, tl.float32)
    total = tl.zeros((PADDED_GROUP,), tl.float32)
    weighted = tl.zeros((PADDED_GROUP, PADDED), tl.float32)
    for first in range(start, end, STEP):
        place = first + tl.arange(0, STEP)
        slots = key_head * capacity + place
        at, inside = slots[:, None] * SIZE + k, (place < end)[:, None] & (k < SIZE)
        key = tl.load(keys + at, mask=inside, other=0).to(OPERAND)
        value = tl.load(values + at, mask=inside, other=0).to(OPERAND)
        scores = tl.dot(query, key.T, input_precision=PRECISION) * scale
        if scales is not None:
            scores *= tl.load(scales + 2 * slots, mask=place < end, other=0)[None, :]
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        scores = tl.where((place < end)[None, :], scores, -float("inf"))
        grown = tl.maximum(largest, tl.max(scores, axis=1))
        weights, shrink = tl.exp(scores - grown[:, None]), tl.exp(largest - grown)
        total, largest = total * shrink + tl.sum(weights, axis=1), grown
        weighted *= shrink[:, None]
        if scales is not None:
            weights *= tl.load(scales + 2 * slots + 1, mask=place < end, other=0)[None, :]
        weighted = tl.dot(weights.to(OPERAND), value, weighted, input_precision=PRECISION)

    part = heads * splits + tl.program_id(1)
    tl.store(sums + part[:, None] * SIZE + k, weighted, mask=wanted)
    tl.store(statistics + 2 * part, largest, mask=member < GROUP)
    tl.store(statistics + 2 * part + 1, total, mask=member < GROUP)


@triton.jit
def _join_shares(
    sums: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    head, k = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    part = head * SPLITS + tl.arange(0, SPLITS)
    weighted = tl.load(sums + part[:, None] * SIZE + k[None, :], mask=k[None, :] < SIZE, other=0)
    largest, total = tl.load(statistics + 2 * part), tl.load(statistics + 2 * part + 1)
    weights = tl.exp(largest - tl.max(largest))
    whole = tl.sum(total * weights)
    if sinks is not None:
        whole += tl.exp(tl.load(sinks + head % HEADS) - tl.max(largest))
    joined = tl.sum(weighted * weights[:, None], axis=0) / whole
    store_rounded(out + head * SIZE + k, joined, k < SIZE)


def attend(plan: Plan, queries: Operand, *rest: Any) -> None:
    _plan(plan, queries, rest[:4], None, *rest[4:])


def store_and_attend(plan: Plan, heads: Operand, *rest: Any) -> None:
    _plan(plan, heads, rest[:4], (*rest[4:7], *map(float, rest[7:9])), *rest[9:])


def _plan(plan: Plan, queries: Operand, cache: Any, turning: Any, *rest: Any) -> None:
    (scale, window, softcap, sinks, out), target = rest, target_of(plan.device)
    (batch, _, heads, size), (_, key_heads, capacity, _) = out.shape, cache[0].shape
    group, padded = heads // key_heads, max(triton.next_power_of_2(size), 16)
    resident, step_bytes, stages = HOPPER_TILE if target.is_hopper else OTHER_TILE
    room = min(resident * target.multiprocessors // (batch * key_heads), _MAX_SPLITS)
    splits = 1 << (max(room, 1).bit_length() - 1)
    sums = plan.scratch((batch * heads, splits, size), torch.float32)
    statistics = plan.scratch((batch * heads, splits, 2), torch.float32)
    shared = {"SIZE": size, "PADDED": padded} | early_launch(target)
    shares = launch(
        plan,
        _attend_to_share,
        (batch * key_heads, splits, 1),
        *(queries, *cache, turning, sums, statistics),
        *(float(scale), float(softcap) or None, min(window or capacity, capacity), capacity),
        KEY_HEADS=key_heads,
        GROUP=group,
        PADDED_GROUP=max(triton.next_power_of_2(group), 16 if target.capability >= 80 else 1),
        PAIRS=turning[0].shape[-1] if turning else 0,
        STEP=min(max(step_bytes // (padded * queries.dtype.itemsize), 16), 128),
        # Without asynchronous copies, the steps in flight wait in registers.
        num_stages=stages if target.has_ptx or padded <= 128 else 1,
        num_warps=4 if target.has_ptx or padded > 128 else 8,
        **float_operands(target, queries.dtype) | shared,
    )
    plan.main.append(shares)
    parts, shared = (sums, statistics, sinks, out), shared | {"HEADS": heads}
    plan.epilogue.append(launch(plan, _join_shares, batch * heads, *parts, SPLITS=splits, **shared))
