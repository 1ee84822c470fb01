"""Norms, the gated activation and the rotary embedding, each in one pass over memory."""

import math
from typing import Any

import triton
import triton.language as tl

from nybble.backends.gpu.blockwise.blocks import store_rounded
from nybble.backends.gpu.runtime.launch import launch
from nybble.backends.plan import Operand, Plan
from nybble.formats.scales import block_count

_VALUES = 2048  # that a program takes at least


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    normed: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With `grad`, this is the backward pass too."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    k = tl.arange(0, PADDED)[None, :]
    at, inside = rows * SIZE + k, (rows < count) & (k < SIZE)
    values, factors = load_floats(x + at, inside), load_floats(weight + k, k < SIZE) + offset
    inverse = tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / SIZE + eps)
    unit = values * inverse
    store_rounded(normed + at, unit * factors, inside)
    if grad is not None:
        pull = load_floats(grad + at, inside) * factors
        along = tl.sum(pull * unit, axis=1, keep_dims=True) / SIZE
        store_rounded(grad_x + at, (pull - unit * along) * inverse, inside)


def rms_norm_backward(
    plan: Plan, x: Operand, weight: Operand, eps: float, offset: float, *rest: Any
) -> None:
    size, count = x.shape[-1], x.shape[:-1].numel()
    padded = triton.next_power_of_2(size)
    rows = block_count(_VALUES, padded)
    arguments = x, weight, float(eps), float(offset), *rest, count
    settings = {"SIZE": size, "PADDED": padded, "ROWS": rows}
    settings["num_warps"] = min(rows * padded // 512, 16)
    plan.main.append(launch(plan, _rms_norm, block_count(count, rows), *arguments, **settings))


def rms_norm(plan: Plan, x: Operand, weight: Operand, eps: float, *rest: Any) -> None:
    offset, _, out = rest
    rms_norm_backward(plan, x, weight, eps, offset, None, None, out)


@triton.jit
def _gated_backward(
    both: tl.tensor,
    grad: tl.tensor,
    grad_both: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    IS_GELU: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    at, wide, inside = row * SIZE + k, row * (2 * SIZE) + k, k < SIZE
    x, factors = load_floats(both + wide, inside), load_floats(both + wide + SIZE, inside)
    pull = load_floats(grad + at, inside)
    # Both activations are x * sigmoid(z). The first constant is 2 sqrt(2 / pi).
    z = 1.5957691216057308 * (x + 0.044715 * x * x * x) if IS_GELU else x
    x_dz = 1.5957691216057308 * (x + 0.134145 * x * x * x) if IS_GELU else x
    share = tl.sigmoid(z)
    store_rounded(grad_both + wide, pull * factors * share * (1 + x_dz * (1 - share)), inside)
    store_rounded(grad_both + wide + SIZE, pull * x * share, inside)
    store_rounded(out + at, x * share * factors, inside)


def gated_backward(plan: Plan, both: Operand, activation: str, *rest: Operand) -> None:
    *rows, size = rest[0].shape
    settings = {"SIZE": size, "IS_GELU": activation != "silu", "VALUES": _VALUES, "num_warps": 8}
    grid = math.prod(rows), block_count(size, _VALUES), 1
    plan.main.append(launch(plan, _gated_backward, grid, both, *rest, **settings))


@triton.jit
def _rotate_heads(
    joined: tl.tensor,
    own: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    """Move a token's heads out of `joined`, or `BACK` into it."""
    own += tl.program_id(0).to(tl.int64) * (HEADS * SIZE)
    heads, out = own if BACK else joined, joined if BACK else own
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    k = tl.arange(0, cosines.shape[1])[None, :]
    at, inside = head * SIZE + k, (head < HEADS) & (k < PAIRS)
    if PAIRS > 0:
        first, second = load_floats(heads + at, inside), load_floats(heads + at + PAIRS, inside)
        store_rounded(out + at, first * cosines - second * sines, inside)
        store_rounded(out + at + PAIRS, second * cosines + first * sines, inside)
    for start in tl.static_range(2 * PAIRS, SIZE, cosines.shape[1]):
        stays = (head < HEADS) & (start + k < SIZE)
        tl.store(out + at + start, tl.load(heads + at + start, mask=stays), mask=stays)


@triton.jit(do_not_specialize=["places"])
def _rotate(
    joined: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    places: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    """One program for each token."""
    k = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
    at = (tl.program_id(0) % places).to(tl.int64) * (2 * PAIRS) + k
    cosine, sine = load_floats(cosines + at, k < PAIRS), load_floats(sines + at, k < PAIRS)
    sine = -sine if BACK else sine
    joined += tl.program_id(0).to(tl.int64) * ((HEADS + 2 * KEY_HEADS) * SIZE)
    _rotate_heads(joined, queries, cosine, sine, HEADS, SIZE, PAIRS, BACK)
    joined += HEADS * SIZE
    _rotate_heads(joined, keys, cosine, sine, KEY_HEADS, SIZE, PAIRS, BACK)
    _rotate_heads(joined + KEY_HEADS * SIZE, values, cosine, sine, KEY_HEADS, SIZE, 0, BACK)


def _plan_rotation(plan: Plan, joined: Operand, parts: Any, angles: Any, back: bool) -> None:
    (batch, tokens, heads, size), (*places, turning) = parts[0].shape, angles[0].shape
    sizes = {"HEADS": heads, "KEY_HEADS": parts[1].shape[2], "SIZE": size, "PAIRS": turning // 2}
    arguments = joined, *parts, *angles, math.prod(places)
    plan.main.append(launch(plan, _rotate, batch * tokens, *arguments, BACK=back, **sizes))


def rotate(plan: Plan, heads: Operand, _: int, *rest: Operand) -> None:
    _plan_rotation(plan, heads, rest[2:], rest[:2], False)


def rotate_backward(plan: Plan, *operands: Operand) -> None:
    _plan_rotation(plan, operands[5], operands[:3], operands[3:5], True)


PLANNERS = (rms_norm, rms_norm_backward, gated_backward, rotate, rotate_backward)
