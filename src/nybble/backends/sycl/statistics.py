"""Statistics of whole tensors."""

from torch import Tensor

from nybble.backends.native.arguments import DTYPES
from nybble.backends.native.library import LibraryFor
from nybble.backends.reference.statistics import chunks_and_ranks


def estimate_quantiles(library_for: LibraryFor, values: Tensor, offset: float, out: Tensor) -> None:
    chunks, ranks = chunks_and_ranks(values, offset, out.numel())
    library_for(values).call(
        "estimate_quantiles",
        *(chunks.data_ptr(), DTYPES[chunks.dtype], *chunks.shape, ranks.data_ptr(), out.data_ptr()),
    )


def histogram_2d(
    library_for: LibraryFor,
    source: Tensor,
    index1: Tensor,
    index2: Tensor,
    rows: int,
    columns: int,
    out: Tensor,
) -> None:
    library_for(source).call(
        "histogram_2d",
        *(source.data_ptr(), DTYPES[source.dtype], source.numel()),
        *(index1.data_ptr(), index2.data_ptr(), rows, columns, out.data_ptr()),
    )


BINDINGS = (estimate_quantiles, histogram_2d)
