"""The optimizers' update rules, on float32 tiles. `c` is a `Coefficients`."""

import triton
import triton.language as tl

RULES = "adam", "ademamix", "momentum", "rmsprop", "lion"  # the branches of `apply_rule`


@triton.jit
def _mix(keep: tl.tensor, old: tl.tensor, gain: tl.tensor, sample: tl.tensor) -> tl.tensor:
    return tl.fma(old, keep, gain * sample)


@triton.jit
def _over_root(
    numerator: tl.tensor, square: tl.tensor, weight: tl.tensor, eps: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    denominator = tl.fma(tl.sqrt(square), weight, eps)
    if PTX:
        # A root lies well inside float32's range, so the general division's scaling is not needed.
        quotient = tl.inline_asm_elementwise(
            "div.approx.ftz.f32 $0, $1, $2;",
            "=f,f,f",
            [numerator, denominator],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        quotient = numerator / denominator
    return quotient


@triton.jit
def apply_rule(
    c: tl.tensor,
    gradient: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    RULE: tl.constexpr,
    SLOTS: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the direction and the three new slots. `SLOTS` has a bit for each that is in use."""
    if RULE == "adam" or RULE == "ademamix":
        first = _mix(c.keep1, first, c.gain1, gradient)
        second = _mix(c.keep2, second, c.gain2, gradient * gradient)
        mean, square = c.weight1 * first, second
        if RULE == "ademamix":
            third = _mix(c.keep3, third, c.gain3, gradient)
            mean = tl.fma(third, c.extra_weight, mean)
        elif SLOTS & 4:
            third = tl.maximum(third, second, tl.PropagateNan.ALL)
            square = third
        direction = _over_root(mean, square, c.weight2, c.eps, PTX)
    elif RULE == "momentum":
        direction = gradient
        if SLOTS & 1:
            first = _mix(c.keep1, first, c.gain1, gradient)
            direction = _mix(c.weight1, first, c.extra_weight, gradient)
    elif RULE == "rmsprop":
        if SLOTS & 4:
            deviation = gradient - third
            first = c.keep1 * tl.fma(c.gain1 * deviation, deviation, first)
            third = tl.fma(deviation, c.gain1, third)
        else:
            first = _mix(c.keep1, first, c.gain1, gradient * gradient)
        direction = _over_root(gradient, first, 1.0, c.eps, PTX)
        if SLOTS & 2:
            second = tl.fma(second, c.keep2, direction)
            direction = second
    else:
        tl.static_assert(RULE == "lion", "this rule has no branch")
        blend = _mix(c.keep1, first, c.gain1, gradient)
        direction = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend))
        first = _mix(c.keep2, first, c.gain2, gradient)
    return direction, first, second, third


@triton.jit
def hashed(counters: tl.tensor) -> tl.tensor:
    bits = (counters ^ counters >> 16) * 0x21F0AAAD
    return (bits ^ bits >> 15) * 0x735A2D97


@triton.jit
def round_at_random(values: tl.tensor, hashes: tl.tensor) -> tl.tensor:
    """Return float32 values that bfloat16 holds, and whose mean over the hashes is `values`."""
    rounded = (values.to(tl.uint32, bitcast=True) + (hashes >> 16)) >> 16 << 16
    return tl.where(values != values, values, rounded.to(tl.float32, bitcast=True))
