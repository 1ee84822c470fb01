"""Plain PyTorch: the specification of each op, and what runs where nothing faster exists."""

import functools

from nybble.backends import Backend, by_name, dequantized, on_each_batch, one_step
from nybble.backends.centered import center_and_quantize
from nybble.backends.reference import (
    adapters,
    blockwise,
    decoder,
    eight_bit,
    experts,
    four_bit,
    int8,
    joined,
    layout,
    optimizer,
    sparse,
    statistics,
    training,
)

# These only combine PyTorch's operators. A backend may replace them.
HELPERS = dequantized.HELPERS | by_name(
    one_step(kernel)
    for family in (adapters, decoder, training, eight_bit, experts, joined)
    for kernel in family.KERNELS
)
# PyTorch's own operators already do these at full speed, so the other backends share them.
SHARED = HELPERS | by_name(
    one_step(kernel)
    for family in (blockwise, int8, layout, sparse, statistics)
    for kernel in family.SHARED_KERNELS
)


def load() -> Backend:
    kernels = by_name(map(one_step, (*blockwise.KERNELS, *four_bit.KERNELS, *int8.KERNELS)))
    kernels |= by_name(map(on_each_batch, optimizer.KERNELS))
    quantize = kernels["quantize_blockwise"]
    kernels["quantize_centered"] = functools.partial(center_and_quantize, quantize)
    return Backend("plain PyTorch", None, kernels | SHARED)
