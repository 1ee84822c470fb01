"""Block scales, in the form that every kernel reads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.errors import DtypeError
from nybble.formats.untrusted import brief

BLOCKSIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_blocksize(blocksize: object, name: str = "blocksize") -> None:
    if not isinstance(blocksize, int) or blocksize not in BLOCKSIZES:
        raise ValueError(f"{name} must be a power of two from 32 to 4096, got {brief(blocksize)}")


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise DtypeError(f"{name} must be float32, float16 or bfloat16, got {dtype}")


def block_count(count: int, blocksize: int) -> int:
    return (count + blocksize - 1) // blocksize


def check_sized(name: str, tensor: object, dtype: torch.dtype, size: int, purpose: str) -> None:
    """Require a tensor of `dtype` with `size` elements; `purpose` says why that many."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype != dtype:
        raise DtypeError(f"{name} must be {dtype}, got {tensor.dtype}")
    if tensor.numel() != size:
        raise ValueError(f"{name} has {tensor.numel()} elements, but needs {size} ({purpose})")


class Scales(NamedTuple):
    """One scale for each `blocksize` values of a flattened tensor.

    Plain scales are float32 in `absmax`. Nested ones are uint8 there, and block `b` has the scale
    `nested_code[absmax[b]] * nested_absmax[b // nested_blocksize] + nested_offset`.
    """

    absmax: Tensor
    blocksize: int
    nested_absmax: Tensor | None = None
    nested_code: Tensor | None = None
    nested_offset: Tensor | None = None
    nested_blocksize: int = 0

    @classmethod
    def of(cls, weight: Any) -> "Scales":
        """Return the scales of a `PackedWeight` in NF4 or FP4."""
        _, absmax, *nesting = weight.tensors
        blocksize, nested_blocksize = weight.format.settings
        return cls(absmax, blocksize, *nesting, nested_blocksize=nested_blocksize)  # type: ignore[misc]

    def tensors(self) -> tuple[Any, ...]:
        return self.absmax, self.nested_absmax, self.nested_code, self.nested_offset

    def check(self, count: int) -> None:
        """Raise unless these are the scales of exactly `count` values."""
        absmax, blocksize, nested_absmax, nested_code, nested_offset, nested_blocksize = self
        check_blocksize(blocksize)
        blocks = block_count(count, blocksize)
        per_block = "one for each block of the data; do its shape and blocksize match?"
        if nested_absmax is None:
            check_sized("absmax", absmax, torch.float32, blocks, per_block)
            return
        check_blocksize(nested_blocksize, "nested blocksize")
        groups = block_count(blocks, nested_blocksize)
        check_sized("absmax", absmax, torch.uint8, blocks, per_block)
        check_sized("nested absmax", nested_absmax, torch.float32, groups, "one for each group")
        check_sized("nested code", nested_code, torch.float32, 256, "one for each byte value")
        check_sized("nested offset", nested_offset, torch.float32, 1, "one for the tensor")

    def decode(self, blocks: Tensor) -> Tensor:
        """Return the float32 scales of the blocks whose indices are `blocks`."""
        stored = self.absmax.reshape(-1)[blocks]
        if self.nested_absmax is None or self.nested_code is None or self.nested_offset is None:
            return stored
        group_scales = self.nested_absmax.reshape(-1)[blocks // self.nested_blocksize]
        codes = self.nested_code.reshape(-1)[stored.int()]
        return codes * group_scales + self.nested_offset.reshape(())
