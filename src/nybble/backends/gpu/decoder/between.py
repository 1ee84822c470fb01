"""Norms, the gated activation, and the rotary embedding.

For one token these are so short that only their latency counts. So each starts while the kernel
before it runs, and lets the next product start to fetch its weights.
"""

from typing import Any

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import magnitude_bits, store_rounded
from nybble.backends.gpu.runtime.hopper import (
    early_launch,
    let_next_kernel_start,
    wait_for_previous_kernel,
)
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.gpu.runtime.target import target_of
from nybble.backends.plan import Operand, Plan
from nybble.formats.scales import block_count

_GATED_VALUES = 1024


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0).to(tl.float32)


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=-1, keep_dims=True) / SIZE + eps)


@triton.jit
def _add_and_norm(
    x: tl.tensor,
    own_weight: tl.tensor,
    factor: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    k = tl.arange(0, PADDED)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + k, k < SIZE
    values, factors = _load(x + at, inside), _load(weight + k, inside) + offset
    if own_weight is not None:
        values *= _inverse_rms(values, eps, SIZE) * (_load(own_weight + k, inside) + offset)
    values *= factor
    if residual is not None:
        values += _load(residual + at, inside)
    store_rounded(total + at, values, inside)
    store_rounded(normed + at, values * _inverse_rms(values, eps, SIZE) * factors, inside)


def add_and_norm(plan: Plan, x: Operand, own_weight: Any, factor: float, *rest: Any) -> None:
    (residual, weight, eps, offset, *outs), size = rest, x.shape[-1]
    arguments = x, own_weight, float(factor), residual, weight, float(eps), float(offset), *outs
    padded = triton.next_power_of_2(size)
    settings = {"SIZE": size, "PADDED": padded, "num_warps": min(max(padded // 256, 1), 16)}
    settings |= early_launch(target_of(plan.device))
    plan.main.append(launch(plan, _add_and_norm, x.numel() // size, *arguments, **settings))


@triton.jit
def _gated(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_GELU: tl.constexpr,
    VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    x, factors = _load(gate + row * STRIDE + k, k < SIZE), _load(up + row * STRIDE + k, k < SIZE)
    # (1 + tanh(z)) / 2 is sigmoid(2 z), and the first constant is 2 sqrt(2 / pi).
    z = 1.5957691216057308 * (x + 0.044715 * x * x * x) if IS_GELU else x
    store_rounded(out + row * SIZE + k, x * tl.sigmoid(z) * factors, k < SIZE)


def gated(plan: Plan, gate: Operand, up: Operand | None, activation: str, out: Operand) -> None:
    size = out.shape[-1]
    settings = {"SIZE": size, "STRIDE": gate.shape[-1], "IS_GELU": activation != "silu"}
    settings |= {"VALUES": _GATED_VALUES} | early_launch(target_of(plan.device))
    grid = out.numel() // size, block_count(size, _GATED_VALUES), 1
    up = up or gate.part((gate.numel() - size,), size)
    plan.main.append(launch(plan, _gated, grid, gate, up, out, **settings))


@triton.jit
def rotated(
    heads: tl.tensor,
    wanted: tl.tensor,
    angles: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """Return the normed and rotated heads that start at the addresses in the column `heads`."""
    k = tl.arange(0, PADDED)[None, :]
    is_first, turns = k < PAIRS, k < 2 * PAIRS
    partner, pair = tl.where(is_first, k + PAIRS, k - PAIRS), tl.where(is_first, k, k - PAIRS)
    own, other = _load(heads + k, wanted & (k < SIZE)), _load(heads + partner, wanted & turns)
    cosines = tl.load(angles + pair, mask=turns, other=1)
    sines = tl.load(angles + PAIRS + pair, mask=turns, other=0)
    if weight is not None:
        inverse = _inverse_rms(own, eps, SIZE)
        own *= inverse * (_load(weight + k, k < SIZE) + offset)
        other *= inverse * (_load(weight + partner, turns) + offset)
    return own * cosines + other * tl.where(is_first, -sines, sines)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def _rotate_and_store(
    queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    lengths: tl.tensor,
    rotations: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program for each token and key head, with the `GROUP` of queries that share it."""
    let_next_kernel_start(OVERLAP)
    wait_for_previous_kernel(OVERLAP)
    token, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, head = token // tokens, token * tl.num_programs(1) + key_head
    place = tl.minimum(tl.maximum(tl.load(lengths + row) + token % tokens, 0), capacity - 1)
    angles, k = rotations + place * (2 * PAIRS), tl.arange(0, PADDED)[None, :]

    member = tl.arange(0, PADDED_GROUP)[:, None]
    starts, wanted = (head * GROUP + member) * SIZE, member < GROUP
    turned = rotated(
        queries + starts, wanted, angles, query_weight, eps, offset, SIZE, PADDED, PAIRS
    )
    store_rounded(out + starts + k, turned, wanted & (k < SIZE))
    new, cache = (new_keys + head * SIZE, new_values + head * SIZE), (keys, values, scales)
    slot = (row * tl.num_programs(1) + key_head) * capacity + place
    store_in_cache(new, cache, slot, angles, key_weight, eps, offset, SIZE, PADDED, PAIRS)


@triton.jit
def store_in_cache(
    new: tl.tuple,
    cache: tl.tuple,
    slot: tl.tensor,
    angles: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """`new` points at one key and its value, and `cache` at the keys, values and scales."""
    one, k = tl.arange(0, 1)[:, None], tl.arange(0, PADDED)[None, :]
    key = rotated(new[0] + one, one == 0, angles, weight, eps, offset, SIZE, PADDED, PAIRS)
    value = _load(new[1] + k, k < SIZE)
    if cache[2] is not None:
        scales = cache[2] + 2 * slot + one
        key, value = _as_codes(key, scales), _as_codes(value, scales + 1)
    store_rounded(cache[0] + slot * SIZE + k, key, k < SIZE)
    store_rounded(cache[1] + slot * SIZE + k, value, k < SIZE)


@triton.jit
def _as_codes(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    step = tl.max(magnitude_bits(x), axis=1, keep_dims=True).to(tl.float32, bitcast=True) / 127
    tl.store(scale, step)
    return tl.floor(x / tl.where(step > 0, step, 1.0) + 0.5)


def rotate_and_store(plan: Plan, queries: Operand, *rest: Any) -> None:
    (*tensors, eps, offset, out), keys, rotations = rest, rest[2], rest[6]
    (batch, tokens, heads, size), (_, key_heads, capacity, _) = queries.shape, keys.shape
    step = launch(
        plan,
        _rotate_and_store,
        (batch * tokens, key_heads, 1),
        *(queries, *tensors, float(eps), float(offset), out, tokens, capacity),
        GROUP=heads // key_heads,
        PADDED_GROUP=triton.next_power_of_2(heads // key_heads),
        SIZE=size,
        PADDED=triton.next_power_of_2(size),
        PAIRS=rotations.shape[-1],
        num_warps=2,
        **early_launch(target_of(plan.device)),
    )
    plan.main.append(step)
