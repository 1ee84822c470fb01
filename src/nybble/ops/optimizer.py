"""Optimizer steps on many tensors at once.

Clipping, trust ratios and per-tensor scales need figures of a whole tensor before any of it is
written. `optimizer_measure` gives those, and `controls` brings what follows from them back, all
without leaving the device. The rows of both are named in `backends/batch.py`.
"""

from torch import Tensor

from nybble.backends.batch import Batch, Coefficients
from nybble.ops.batch_op import define_batch_op


@define_batch_op(writes=True)
def optimizer_step(batch: Batch, coefficients: Coefficients, controls: Tensor | None) -> None:
    """Update parameters and state in place, in float32, from state that is not yet rounded.

    8-bit state gets the nearest code against its new scale, but only a mean square of 0 gets the
    code of 0. Where a gradient is not finite, it is cleared and the parameter left alone. The
    scales of per-tensor state are only read: the caller stores the new ones afterwards. 4-bit state
    gets one of the two nearest codes, at random, such that it is right on average.

    Live controls replace `coefficients`, which must still say whether there is a `coupled_decay`.
    """
    if batch.codec.has_one_scale and controls is None:
        raise ValueError("state with one scale a tensor needs its new maxima in controls")


@define_batch_op(writes=False)
def optimizer_measure(batch: Batch, coefficients: Coefficients, controls: Tensor | None) -> None:
    """Return float32 [6, tensors] about the step that these arguments would take.

    The rows are the squared norms of the gradient as given, of the parameter and of the
    direction, and the largest magnitude of each new slot.
    """
