"""Norms, the gated activation and the rotary embedding, each in one pass over memory."""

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
    gate: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    IS_GELU: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    inside = at < count
    x, factors = load_floats(gate + at, inside), load_floats(up + at, inside)
    pull = load_floats(grad + at, inside)
    # Both activations are x * sigmoid(z). The first constant is 2 sqrt(2 / pi).
    z = 1.5957691216057308 * (x + 0.044715 * x * x * x) if IS_GELU else x
    x_dz = 1.5957691216057308 * (x + 0.134145 * x * x * x) if IS_GELU else x
    share = tl.sigmoid(z)
    store_rounded(grad_gate + at, pull * factors * share * (1 + x_dz * (1 - share)), inside)
    store_rounded(grad_up + at, pull * x * share, inside)
    store_rounded(out + at, x * share * factors, inside)


def gated_backward(plan: Plan, gate: Operand, up: Operand, activation: str, *rest: Operand) -> None:
    settings = {"IS_GELU": activation != "silu", "VALUES": _VALUES, "num_warps": 8}
    programs, arguments = block_count(gate.numel(), _VALUES), (gate, up, *rest, gate.numel())
    plan.main.append(launch(plan, _gated_backward, programs, *arguments, **settings))


@triton.jit
def _rotate_heads(
    heads: tl.tensor,
    out: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    head, k = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, cosines.shape[1])[None, :]
    at = (tl.program_id(0).to(tl.int64) * HEADS + head) * SIZE + k
    inside = (head < HEADS) & (k < PAIRS)
    first, second = load_floats(heads + at, inside), load_floats(heads + at + PAIRS, inside)
    store_rounded(out + at, first * cosines - second * sines, inside)
    store_rounded(out + at + PAIRS, second * cosines + first * sines, inside)
    for start in tl.static_range(2 * PAIRS, SIZE, cosines.shape[1]):
        stays = (head < HEADS) & (start + k < SIZE)
        tl.store(out + at + start, tl.load(heads + at + start, mask=stays), mask=stays)


@triton.jit(do_not_specialize=["places"])
def _rotate(
    queries: tl.tensor,
    keys: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    sign: tl.tensor,
    new_queries: tl.tensor,
    new_keys: tl.tensor,
    places: tl.tensor,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    PADDED_KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
) -> None:
    """One program for each token."""
    k = tl.arange(0, PADDED_PAIRS)[None, :]
    at = (tl.program_id(0) % places).to(tl.int64) * (2 * PAIRS) + k
    cosine, sine = load_floats(cosines + at, k < PAIRS), load_floats(sines + at, k < PAIRS) * sign
    _rotate_heads(queries, new_queries, cosine, sine, HEADS, PADDED_HEADS, SIZE, PAIRS)
    _rotate_heads(keys, new_keys, cosine, sine, KEY_HEADS, PADDED_KEY_HEADS, SIZE, PAIRS)


def rotate(plan: Plan, queries: Operand, keys: Operand, cosines: Operand, *rest: Any) -> None:
    (sines, back, *outs), (batch, tokens, heads, size) = rest, queries.shape
    sizes = {"HEADS": heads, "KEY_HEADS": keys.shape[2], "PAIRS": cosines.shape[-1] // 2}
    sizes |= {f"PADDED_{name}": triton.next_power_of_2(max(sizes[name], 1)) for name in sizes}
    places = cosines.shape[:-1].numel()
    arguments = queries, keys, cosines, sines, -1.0 if back else 1.0, *outs, places
    plan.main.append(launch(plan, _rotate, batch * tokens, *arguments, SIZE=size, **sizes))


PLANNERS = (rms_norm, rms_norm_backward, gated_backward, rotate)
