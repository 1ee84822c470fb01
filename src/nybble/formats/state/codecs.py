"""How a slot is stored: as floats, or as codes of 8 or 4 bits with their scales."""

import dataclasses
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from nybble.formats.codebooks import create_dynamic_map
from nybble.formats.scales import block_count
from nybble.formats.state.nibbles import nibble_map
from nybble.formats.state.slots import Slot

BLOCKSIZE = 256
OLD_BLOCKSIZE = 2048  # of bitsandbytes before 0.44
# Smaller state becomes zero, so that none of it decays into subnormals. The scale of a 4-bit mean
# square stops here instead.
SMALLEST_SCALE = 2.0**-100


@dataclasses.dataclass(frozen=True, eq=False)
class Codec:
    name: str  # by which kernels know it
    bits: int
    dtype: torch.dtype
    scales_name: str = ""  # in the keys of its scales, by which saved state is recognized
    blocksize: int | None = None

    @property
    def is_quantized(self) -> bool:
        return bool(self.scales_name)

    @property
    def has_one_scale(self) -> bool:
        """Then a step must find each tensor's new maximum before it can write a code."""
        return self.is_quantized and self.blocksize is None

    @property
    def is_packed(self) -> bool:
        """Then two codes share a byte, and a step rounds them at random."""
        return self.bits == 4

    def stored_count(self, count: int) -> int:
        return block_count(count, 2) if self.is_packed else count

    def stored_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return (self.stored_count(shape.numel()),) if self.is_packed else shape

    def map_for(self, slot: Slot) -> Tensor:
        """Return the values by code, as a shared CPU tensor that nothing may change."""
        return nibble_map(slot.is_square) if self.is_packed else dynamic_map(slot.signed)

    def scales_key(self, slot: Slot) -> str:
        return f"{self.scales_name}{slot.number}"

    def scale_count(self, count: int) -> int:
        return 1 if self.blocksize is None else block_count(count, self.blocksize)


FLOAT = Codec("float", 32, torch.float32)
BLOCKWISE = Codec("blockwise", 8, torch.uint8, "absmax", BLOCKSIZE)
PER_TENSOR = Codec("per_tensor", 8, torch.uint8, "max")
FOUR_BIT = Codec("four_bit", 4, torch.uint8, "nibble_absmax", BLOCKSIZE)
CODECS = {codec.name: codec for codec in (FLOAT, BLOCKWISE, PER_TENSOR, FOUR_BIT)}


def codec_of(state: Mapping[str, object]) -> Codec:
    for codec in CODECS.values():
        if codec.scales_name and f"{codec.scales_name}1" in state:
            return codec
    return FLOAT


@functools.cache
def dynamic_map(signed: bool) -> Tensor:
    """Return the shared CPU copy of the map, which nothing may change."""
    return create_dynamic_map(signed)
