"""The matrix layouts of cuBLASLt's integer product, which older checkpoints and scripts use.

A tiled layout pads the matrix with zeros, and stores it as strips of 32 columns. Within a strip it
permutes the digits of the row and column index.
"""

from typing import NamedTuple

STRIP = 32


class Tiling(NamedTuple):
    tile_rows: int
    row_digits: tuple[int, ...]  # the radices of a row's index within a tile, highest first
    column_digits: tuple[int, ...]  # those of a column's index within a strip
    stored: tuple[int, ...]  # all those digits, numbered in that order, from slowest to fastest


TILINGS = {
    "col32": Tiling(1, (), (32,), (0,)),
    "col_turing": Tiling(8, (4, 2), (8, 4), (1, 2, 0, 3)),
    "col_ampere": Tiling(32, (4, 4, 2), (32,), (1, 0, 2, 3)),
}
ORDERS = ("row", "col", *TILINGS)

# The values of `weight_format` in an int8 checkpoint.
LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING = {"row": 0, "col32": 1, "col_turing": 2, "col_ampere": 3}
INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING = {
    number: name for name, number in LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING.items()
}


class UnknownOrder(NotImplementedError, ValueError):
    """Also a NotImplementedError, which bitsandbytes raises for this."""


def check_order(order: object) -> None:
    if order not in ORDERS:
        raise UnknownOrder(f"the order must be one of {', '.join(ORDERS)}, got {order!r}")


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def buffer_shape(rows: int, columns: int, order: str) -> tuple[int, int]:
    """Return the shape of the tensor that holds a matrix in `order`."""
    check_order(order)
    if order not in TILINGS:
        return rows, columns
    return round_up(rows, TILINGS[order].tile_rows), round_up(columns, STRIP)
