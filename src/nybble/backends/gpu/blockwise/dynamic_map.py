"""Encoding with the dynamic map by arithmetic. `csrc/math/dynamic_map.h` explains the method."""

import triton
import triton.language as tl


@triton.jit
def dynamic_code(values: tl.tensor, SIGNED: tl.constexpr, SQUARE: tl.constexpr) -> tl.tensor:
    """Return the uint8 codes nearest to values in [-1, 1]. Of a square, only 0 is coded as 0."""
    CELLS: tl.constexpr = 64 if SIGNED else 128  # in the top decade
    size = tl.abs(values)
    # Positive floats order as their bits do, and Hopper finds the least of three integers at once.
    least = tl.fma(size, CELLS / 0.9, CELLS * 8 / 9).to(tl.int32, bitcast=True)
    for below in tl.static_range(1, 7):
        line = tl.fma(size, CELLS / 0.9 * 5**below, (CELLS >> below) * 8 / 9)
        least = tl.minimum(least, line.to(tl.int32, bitcast=True))
    position = least.to(tl.float32, bitcast=True)
    decade_start = (position - 0.2).to(tl.int32, bitcast=True) & 0x7F800000
    cell = tl.minimum(position, tl.fma(decade_start.to(tl.float32, bitcast=True), 2.0, -1.0))
    if SQUARE:
        cell = tl.where(values > 0, tl.maximum(cell, 1.0 if SIGNED else 2.0), cell)
    elif SIGNED:
        sign = values.to(tl.uint32, bitcast=True) & 0x80000000
        cell = (cell.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    cell = tl.where(values > 1 - 0.225 / CELLS, 2.0 * CELLS, cell)
    return (cell.to(tl.int32) + (127 if SIGNED else -1)).to(tl.uint8)
