"""Codebooks of 256 float32 entries for blockwise 8-bit quantization.

A map of fewer than 8 bits is filled up with zeros. Every map is sorted.
"""

import torch
from torch import Tensor

CODE_SIZE = 256


def check_total_bits(total_bits: int) -> None:
    if not isinstance(total_bits, int) or not 2 <= total_bits <= 8:
        raise ValueError(f"total_bits must be an integer from 2 to 8, got {total_bits!r}")


def fill_and_sort(values: Tensor) -> Tensor:
    """Pad `values` with zeros to a sorted float32 map of 256 entries."""
    padding = values.new_zeros(CODE_SIZE - values.numel())
    return torch.cat([values, padding]).float().sort().values


def _linspace(start: float, end: float, steps: int) -> Tensor:
    # Stored maps must match to the bit, whatever the default dtype and device are.
    return torch.linspace(start, end, steps, dtype=torch.float32, device="cpu")


def _midpoints(parts: int) -> Tensor:
    edges = _linspace(0.1, 1, parts + 1)
    return (edges[:-1] + edges[1:]) / 2


def create_dynamic_map(
    signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8, *, n: int | None = None
) -> Tensor:
    """Return the dynamic map, float32 [256]: decades that are each evenly divided.

    It holds 0 and 1 but not -1. There are `max_exponent_bits` decades, or `total_bits - 1` if
    that is fewer. `n` is the old name of `max_exponent_bits`.
    """
    check_total_bits(total_bits)
    decades = min(max_exponent_bits if n is None else n, total_bits - 1)
    if decades < 0:
        raise ValueError(f"max_exponent_bits must not be negative, got {decades}")
    spare_bits = total_bits - 1 - decades
    fraction_bits = spare_bits if signed else spare_bits + 1
    pieces = [
        _midpoints(2 ** (decade + fraction_bits)) * 10 ** (decade - decades + 1)
        for decade in range(decades)
    ]
    if spare_bits:
        pieces.append(_midpoints(2**spare_bits - 1))
    if signed:
        pieces += [-piece for piece in pieces]
    return fill_and_sort(torch.cat([*pieces, _linspace(0, 1, 2)]))


def create_linear_map(
    signed: bool = True, total_bits: int = 8, add_zero: bool = True, *, bits: int | None = None
) -> Tensor:
    """Return evenly spaced points on [-1, 1] or [0, 1], float32 [256].

    A signed map gives up one point to hold zero, unless it has 8 bits and `add_zero` is off.
    `bits` is the old name of `total_bits`.
    """
    total_bits = total_bits if bits is None else bits
    check_total_bits(total_bits)
    points = 2**total_bits - int(signed and (add_zero or total_bits < 8))
    values = _linspace(-1 if signed else 0, 1, points)
    if points % 2:
        values[points // 2] = 0  # linspace misses it by a rounding error
    return fill_and_sort(values)


def create_normal_map(
    offset: float = 0.9677083, use_extra_value: bool = True, *, total_bits: int = 4
) -> Tensor:
    """Return quantiles of the normal distribution scaled to [-1, 1], float32 [256].

    `offset` is the probability of the outermost point. `use_extra_value` spends the one code
    that symmetry leaves over on the positive side. The defaults give the NF4 values.
    """
    check_total_bits(total_bits)
    if not 0.5 < offset < 1:
        raise ValueError(f"offset must lie between 0.5 and 1, got {offset}")

    def quantiles(count: int) -> Tensor:
        return torch.special.ndtri(_linspace(offset, 0.5, count + 1)[:-1].double())

    per_side = 2 ** (total_bits - 1) - 1
    values = fill_and_sort(torch.cat([quantiles(per_side + use_extra_value), -quantiles(per_side)]))
    return values / values.max()


def create_fp8_map(
    signed: bool = True, exponent_bits: int = 5, precision_bits: int = 2, total_bits: int = 8
) -> Tensor:
    """Return a small floating-point grid scaled to a maximum of 1, float32 [256].

    It is not IEEE: it has no infinity or NaN, and its subnormals lie one binade lower.
    """
    check_total_bits(total_bits)
    if (
        exponent_bits < 1
        or precision_bits < 0
        or signed + exponent_bits + precision_bits != total_bits
    ):
        raise ValueError(
            f"exponent_bits={exponent_bits} (at least 1), precision_bits={precision_bits} and "
            f"{int(signed)} sign bit must add up to total_bits={total_bits}"
        )
    bias = 2 ** (exponent_bits - 1)
    fractions = [mantissa / 2**precision_bits for mantissa in range(2**precision_bits)]
    grid = [fraction * 2.0**-bias for fraction in fractions]
    for exponent in range(1, 2**exponent_bits):
        grid += [(1 + fraction) * 2.0 ** (bias + 1 - exponent) for fraction in fractions]
    values = torch.tensor(grid, dtype=torch.float64, device="cpu") / max(grid)
    return fill_and_sort(torch.cat([values, 0 - values]) if signed else values)
