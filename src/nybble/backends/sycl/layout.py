"""Matrix layouts."""

from torch import Tensor

from nybble.backends.native.arguments import pointer
from nybble.backends.native.declarations import enum
from nybble.backends.native.library import LibraryFor
from nybble.formats.layouts import buffer_shape


def to_layout(library_for: LibraryFor, matrix: Tensor, order: str, out: Tensor) -> None:
    matrix = matrix.resolve_conj()
    library_for(matrix).call(
        "to_layout",
        *(matrix.data_ptr(), matrix.element_size(), *matrix.shape),
        *(enum("NybbleOrder")[order], *out.shape, out.data_ptr()),
    )


def columns_from_layout(
    library_for: LibraryFor,
    buffer: Tensor,
    order: str,
    rows: int,
    columns: int,
    indices: Tensor | None,
    out: Tensor,
) -> None:
    buffer = buffer.resolve_conj()
    library_for(buffer).call(
        "from_layout",
        *(buffer.data_ptr(), buffer.element_size(), enum("NybbleOrder")[order]),
        *(*buffer_shape(rows, columns, order), pointer(indices), *out.shape, out.data_ptr()),
    )


def from_layout(
    library_for: LibraryFor, buffer: Tensor, order: str, rows: int, columns: int, out: Tensor
) -> None:
    columns_from_layout(library_for, buffer, order, rows, columns, None, out)


BINDINGS = (to_layout, from_layout, columns_from_layout)
