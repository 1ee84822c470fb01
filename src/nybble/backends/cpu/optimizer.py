"""Optimizer steps."""

from torch import Tensor

from nybble.backends.batch import Batch, Coefficients
from nybble.backends.cpu.builds import library
from nybble.backends.native import batch_arguments, pointer


def optimizer_step(batch: Batch, coefficients: Coefficients, controls: Tensor | None) -> None:
    library().call("optimizer_step", *batch_arguments(batch, coefficients), pointer(controls))


def optimizer_measure(
    batch: Batch, coefficients: Coefficients, controls: Tensor | None, out: Tensor
) -> None:
    library().call(
        "optimizer_measure",
        *(*batch_arguments(batch, coefficients), pointer(controls), out.data_ptr()),
    )


KERNELS = (optimizer_step, optimizer_measure)
