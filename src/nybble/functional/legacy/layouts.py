"""Matrices in cuBLASLt's layouts, and the integer product on them.

A layout's state is `(logical shape, order)`. A tensor of three dimensions counts as a matrix with
the first two as its rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from nybble import ops
from nybble.errors import DtypeError
from nybble.formats.layouts import STRIP, TILINGS, buffer_shape, check_order
from nybble.formats.scales import check_sized
from nybble.functional.int8 import int8_linear_matmul
from nybble.ops.checks import check_indices, check_matrix

State = tuple[Sequence[int], str]
_WEIGHT_ORDERS = ("col_turing", "col_ampere")


def get_special_format_str() -> str:
    """Return the order that "colx" stands for: "col_ampere" on an Ampere GPU, else "col_turing"."""
    is_ampere = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 8
    return "col_ampere" if is_ampere else "col_turing"


def _order(name: str) -> str:
    name = get_special_format_str() if name == "colx" else name
    check_order(name)
    return name


def _matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) not in (2, 3):
        raise ValueError(f"a layout needs two or three dimensions, got shape {tuple(shape)}")
    return math.prod(shape[:-1]), shape[-1]


def _read_state(
    name: str, state: Any, orders: Sequence[str] | None = None
) -> tuple[torch.Size, str]:
    if not isinstance(state, tuple | list) or len(state) != 2 or not isinstance(state[1], str):
        raise TypeError(f"{name} must be (shape, order), as `transform` returns; got {state!r}")
    shape, order = torch.Size(state[0]), _order(state[1])
    if orders is not None and order not in orders:
        raise ValueError(f"{name} must be in {' or '.join(orders)} order, got {state[1]!r}")
    return shape, order


def _row_major(buffer: Tensor, shape: Sequence[int], order: str) -> Tensor:
    return ops.from_layout(buffer, order, *_matrix_shape(shape))


def _stored_shape(shape: Sequence[int], order: str) -> Sequence[int]:
    return buffer_shape(*_matrix_shape(shape), order) if order in TILINGS else shape


def _transposed(shape: Sequence[int]) -> torch.Size:
    return torch.Size(_matrix_shape(shape)[::-1])


def get_transform_buffer(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: Device,
    to_order: str,
    from_order: str = "row",
    transpose: bool = False,
) -> tuple[Tensor, State]:
    """Return zeros to hold a tensor of `shape`, or its transpose, in `to_order`; and its state."""
    order = _order(to_order)
    shape = _transposed(shape) if transpose else torch.Size(shape)
    return torch.zeros(_stored_shape(shape, order), dtype=dtype, device=device), (shape, order)


def transform(
    A: Tensor,
    to_order: str,
    from_order: str = "row",
    out: Tensor | None = None,
    transpose: bool = False,
    state: State | None = None,
    ld: Sequence[int] | None = None,
) -> tuple[Tensor, State]:
    """Copy a tensor of any dtype from one order to another; returns the buffer and its state.

    The orders are "row", "col", "col32", "col_turing", "col_ampere" and "colx".

    Args:
        state: that of `A`. It overrides `from_order`, and tells padding from data.
        transpose: lay out the transposed matrix. The new state has two dimensions.
        ld: the dimensions that form the rows, if not all but the last. The same holds then.
    """
    shape, from_order = _read_state("state", (A.shape, from_order) if state is None else state)
    order, matrix = _order(to_order), _row_major(A, shape, from_order)
    if ld is not None and list(ld) != list(range(len(shape) - 1)):
        rest = [dim for dim in range(len(shape)) if dim not in ld]
        if sorted([*ld, *rest]) != list(range(len(shape))):
            raise ValueError(
                f"ld must list dimensions of a tensor of shape {tuple(shape)}, got {ld}"
            )
        sizes = [math.prod(shape[dim] for dim in dims) for dims in (ld, rest)]
        matrix = matrix.view(shape).permute(*ld, *rest).reshape(sizes)
        shape = matrix.shape
    if transpose:
        matrix, shape = matrix.T, _transposed(shape)
    buffer = ops.to_layout(matrix, order, out=(out,))
    return buffer.view(_stored_shape(shape, order)) if out is None else out, (shape, order)


nvidia_transform = transform


def igemmlt(A: Tensor, B: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, State]:
    """Return `A @ B.T` exactly, in col32 order, and its state.

    Call it as `(A, B, SA, SB, out=None, Sout=None, dtype=torch.int32)` or `(A, B, C, SA, SB, SC)`.
    `A` is int8 [..., K] in col32 order, and `B` int8 [N, K] in col_turing or col_ampere order. An
    int8 result saturates.
    """
    if "C" in kwargs or (args and isinstance(args[0], Tensor)):
        return _igemmlt_into(A, B, *args, **kwargs)
    return _igemmlt(A, B, *args, **kwargs)


def _igemmlt_into(
    A: Tensor, B: Tensor, C: Tensor, SA: State, SB: State, SC: State
) -> tuple[Tensor, State]:
    return _igemmlt(A, B, SA, SB, C, SC, C.dtype)


def _igemmlt(
    A: Tensor,
    B: Tensor,
    SA: State,
    SB: State,
    out: Tensor | None = None,
    Sout: State | None = None,
    dtype: torch.dtype = torch.int32,
) -> tuple[Tensor, State]:
    if dtype not in (torch.int32, torch.int8):
        raise DtypeError(f"the result must be int32 or int8, got {dtype}")
    left, right = _read_state("SA", SA, ["col32"]), _read_state("SB", SB, _WEIGHT_ORDERS)
    product = int8_linear_matmul(_row_major(A, *left), _row_major(B, *right))
    shape = torch.Size([*left[0][:-1], product.shape[1]])
    if Sout is not None and _matrix_shape(_read_state("Sout", Sout, ["col32"])[0]) != product.shape:
        raise ValueError(f"the product has shape {tuple(shape)}, but Sout has {tuple(Sout[0])}")
    if dtype == torch.int8:
        product = product.clamp(-128, 127).to(dtype)
    return ops.to_layout(product, "col32", out=(out,)), Sout or (shape, "col32")


def mm_dequant(
    A: Tensor,
    quant_state: State,
    row_stats: Tensor,
    col_stats: Tensor,
    out: Tensor | None = None,
    new_row_stats: Tensor | None = None,
    new_col_stats: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`int8_mm_dequant` for the int32 result of `igemmlt` and its state; gives a row-major matrix.

    The `new_*_stats` are only checked for their length, as in bitsandbytes.
    """
    product = _row_major(A, *_read_state("quant_state", quant_state))
    for name, stats, size in zip(
        ("new_row_stats", "new_col_stats"),
        (new_row_stats, new_col_stats),
        product.shape,
        strict=True,
    ):
        if stats is not None:
            check_sized(name, stats, stats.dtype, size, "as many as the old ones")
    return ops.int8_scale_product(product, row_stats, col_stats, bias, torch.float16, out=(out,))


def extract_outliers(A: Tensor, SA: State, idx: Tensor) -> Tensor:
    """Return the columns `idx` of a matrix in any layout, as row-major [rows, len(idx)]."""
    shape, order = _read_state("SA", SA)
    check_indices("idx", idx, shape[-1])
    return ops.columns_from_layout(A, order, *_matrix_shape(shape), idx.long())


def get_inverse_transform_indices(
    transform_tile: Callable[[Tensor], Tensor], tile_size: tuple[int, int]
) -> Tensor:
    """Return, for each stored place of a tile, the row-major index that it comes from; int64.

    `transform_tile` lays out one int8 tile of `tile_size`.
    """
    source = torch.arange(math.prod(tile_size), device="cpu").view(tile_size)
    found = torch.zeros_like(source)
    for shift in range(0, max(source.numel() - 1, 1).bit_length(), 7):
        digits = transform_tile((source >> shift & 127).to(torch.int8))
        found += digits.cpu().reshape(tile_size).long() << shift
    return found


def get_tile_inds(format: str, device: Device) -> Tensor:
    """`get_inverse_transform_indices` for "col_turing" (8 x 32) or "col_ampere" (32 x 32)."""
    _, order = _read_state("format", ((), format), _WEIGHT_ORDERS)
    source = torch.arange(TILINGS[order].tile_rows * STRIP, device=device)
    return ops.to_layout(source.view(-1, STRIP), order)


def undo_layout(permuted_tensor: Tensor, tile_indices: Tensor) -> Tensor:
    """Return a tiled buffer in row-major order, padding included, given `get_tile_inds`."""
    check_matrix("permuted_tensor", permuted_tensor)
    check_matrix("tile_indices", tile_indices)
    (rows, columns), (tile_rows, tile_columns) = permuted_tensor.shape, tile_indices.shape
    if not tile_indices.numel() or rows % tile_rows or columns % tile_columns:
        raise ValueError(f"{rows} x {columns} is not made of {tile_rows} x {tile_columns} tiles")
    check_indices("tile_indices", tile_indices, tile_indices.numel())
    stored_at = tile_indices.to(permuted_tensor.device).flatten().argsort()
    tiles = permuted_tensor.reshape(-1, tile_indices.numel())[:, stored_at]
    strips = tiles.view(columns // tile_columns, rows, tile_columns)
    return strips.transpose(0, 1).reshape(rows, columns)
