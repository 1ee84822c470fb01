"""What an optimizer stores for one parameter.

A rule keeps up to three tensors of the parameter's shape, its slots. Each is float32, or uint8
codes of the dynamic map with one scale for each block of 256 or one for the whole tensor.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from nybble.formats.codebooks import create_dynamic_map

BLOCKSIZE = 256
OLD_BLOCKSIZE = 2048  # of bitsandbytes before 0.44
HISTORY_LENGTH = 100  # of the squared gradient norms that percentile clipping keeps
VECTOR_SIZES = {"gnorm_vec": HISTORY_LENGTH, "unorm_vec": 1}
NESTING_KEY = "__bnb_optimizer_quant_state__"

FLOAT, BLOCKWISE, PER_TENSOR = STORAGES = ("float", "blockwise", "per_tensor")


class Slot(NamedTuple):
    number: int  # in its keys: `state1`, `qmap1`, and `absmax1` or `max1`
    signed: bool = True
    # A mean square divides the step. If it rounded to 0, the next step could be enormous.
    is_square: bool = False
    optional: bool = False
    row: int | None = None  # where two slots are stacked under one key

    @property
    def values_key(self) -> str:
        return f"state{self.number}"

    @property
    def map_key(self) -> str:
        return f"qmap{self.number}"

    def scales_key(self, storage: str) -> str:
        return f"absmax{self.number}" if storage == BLOCKWISE else f"max{self.number}"


SLOTS = {
    # mean, mean square, largest mean square so far
    "adam": (
        Slot(1),
        Slot(2, False, is_square=True),
        Slot(3, False, is_square=True, optional=True),
    ),
    # fast mean, mean square, slow mean
    "ademamix": (Slot(1, row=0), Slot(2, False, is_square=True), Slot(1, row=1)),
    "momentum": (Slot(1, optional=True),),
    # mean square, or the variance if there is a mean; momentum; mean
    "rmsprop": (Slot(1, is_square=True), Slot(2, optional=True), Slot(3, optional=True)),
    "lion": (Slot(1),),
}


def storage_of(state: Mapping[str, object]) -> str:
    return BLOCKWISE if "absmax1" in state else PER_TENSOR if "max1" in state else FLOAT


@functools.cache
def dynamic_map(signed: bool) -> Tensor:
    """Return the shared CPU copy of the map, which nothing may change."""
    return create_dynamic_map(signed)
