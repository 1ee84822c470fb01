"""Encoding with the signed dynamic map by arithmetic. `csrc/math/dynamic_map.h` explains how."""

import triton
import triton.language as tl

_CELLS = tl.constexpr(64)  # in the top decade


@triton.jit
def dynamic_code(values: tl.tensor) -> tl.tensor:
    """Return the uint8 codes nearest to values in [-1, 1]."""
    size = tl.abs(values)
    position = tl.fma(size, _CELLS / 0.9, _CELLS * 8 / 9)
    for below in tl.static_range(1, 7):
        line = tl.fma(size, _CELLS / 0.9 * 5**below, (_CELLS >> below) * 8 / 9)
        position = tl.minimum(position, line)
    decade_start = (position - 0.2).to(tl.int32, bitcast=True) & 0x7F800000
    cell = tl.minimum(position, tl.fma(decade_start.to(tl.float32, bitcast=True), 2.0, -1.0))
    cell = tl.where(values > 1 - 0.225 / _CELLS, 2.0 * _CELLS, tl.where(values < 0, -cell, cell))
    return (cell.to(tl.int32) + 127).to(tl.uint8)
