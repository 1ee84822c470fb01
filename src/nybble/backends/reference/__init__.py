"""Plain PyTorch: the specification of each op, and what runs where nothing faster exists."""

from nybble.backends import Backend, by_name
from nybble.backends.reference import (
    blockwise,
    four_bit,
    int8,
    layout,
    optimizer,
    sparse,
    statistics,
)

# PyTorch's own operators already do these at full speed, so the other backends share them.
SHARED_KERNELS = (
    *blockwise.SHARED_KERNELS,
    *int8.SHARED_KERNELS,
    *layout.SHARED_KERNELS,
    *sparse.SHARED_KERNELS,
    *statistics.SHARED_KERNELS,
)


def load() -> Backend:
    own = (*blockwise.KERNELS, *four_bit.KERNELS, *int8.KERNELS, *optimizer.KERNELS)
    kernels = by_name([*own, *SHARED_KERNELS])
    return Backend("plain PyTorch", None, kernels)
