"""Plain PyTorch: the specification of each op, and what runs where nothing faster exists."""

from nybble.backends import Backend, by_name
from nybble.backends.reference import blockwise, four_bit, statistics

# PyTorch's own operators already do these at full speed, so the other backends share them.
SHARED_KERNELS = statistics.KERNELS


def load() -> Backend:
    kernels = by_name([*blockwise.KERNELS, *four_bit.KERNELS, *SHARED_KERNELS])
    return Backend("plain PyTorch", None, kernels)
