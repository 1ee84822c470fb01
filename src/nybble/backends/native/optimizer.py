"""Optimizer steps."""

from torch import Tensor

from nybble.backends.batch import Batch, Coefficients
from nybble.backends.native.arguments import batch_arguments
from nybble.backends.native.library import LibraryFor


def optimizer_step(
    library_for: LibraryFor, batch: Batch, coefficients: Coefficients, controls: Tensor | None
) -> None:
    library_for(batch.params[0]).call(
        "optimizer_step", *batch_arguments(batch, coefficients, controls)
    )


def optimizer_measure(
    library_for: LibraryFor,
    batch: Batch,
    coefficients: Coefficients,
    controls: Tensor | None,
    out: Tensor,
) -> None:
    library_for(batch.params[0]).call(
        "optimizer_measure", *batch_arguments(batch, coefficients, controls), out.data_ptr()
    )


BINDINGS = (optimizer_step, optimizer_measure)
