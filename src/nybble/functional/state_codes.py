"""Whole tensors of quantized optimizer state to and from float32; in 8 bits, with any map."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nybble import ops
from nybble.formats.codebooks import CODE_SIZE
from nybble.formats.scales import Scales, block_count, check_sized
from nybble.formats.state import nibbles
from nybble.formats.state.codecs import BLOCKSIZE, OLD_BLOCKSIZE, SMALLEST_SCALE, dynamic_map
from nybble.internals.pytorch import version_of

# Comparing a map waits for its device, so the answer is kept until the map is written to.
_compared = WeakIdKeyDictionary()


def is_dynamic_map(name: str, qmap: Tensor, signed: bool) -> bool:
    check_sized(name, qmap, torch.float32, CODE_SIZE, "one for each byte value")
    question = signed, version_of(qmap)
    if _compared.get(qmap, (None,))[0] != question:
        answer = torch.allclose(qmap.cpu().flatten(), dynamic_map(signed), rtol=1e-6, atol=0)
        _compared[qmap] = question, answer
    return bool(_compared[qmap][1])


def blocksize_of(name: str, scales: Tensor, count: int) -> int:
    """No checkpoint records the block size, so it is told from the number of scales."""
    if isinstance(scales, Tensor) and (
        scales.numel() == block_count(count, OLD_BLOCKSIZE) != block_count(count, BLOCKSIZE)
    ):
        blocksize = OLD_BLOCKSIZE
    else:
        blocksize = BLOCKSIZE
    purpose = f"one for each {BLOCKSIZE} of {count} values"
    check_sized(name, scales, torch.float32, block_count(count, blocksize), purpose)
    return blocksize


def decode_state(codes: Tensor, scales: Tensor, qmap: Tensor, blocksize: int | None) -> Tensor:
    """Without a `blocksize` there is one scale."""
    if blocksize is None:
        return ops.dequantize_unscaled(codes, qmap).mul_(scales.reshape(()))
    return ops.dequantize_blockwise(codes, Scales(scales, blocksize), qmap, torch.float32)


def encode_state(
    values: Tensor, qmap: Tensor, scaling: int | Tensor, *, is_square: bool
) -> tuple[Tensor, Tensor]:
    """Return codes and scales. `scaling` is a block size, or the one scale to use.

    As in a step, a mean square above 0 stays above 0.
    """
    if isinstance(scaling, Tensor):
        scales = scaling
        codes = ops.quantize_unscaled(values / scales.masked_fill(scales == 0, 1), qmap)
    else:
        codes, scales = ops.quantize_blockwise(values, qmap, scaling, None)
    codes = codes.view(values.shape)
    if is_square:
        least = qmap.masked_fill(qmap <= 0, torch.inf).argmin().byte()
        codes = torch.where(
            (values > 0) & (ops.dequantize_unscaled(codes, qmap) <= 0), least, codes
        )
    return codes, scales


def decode_nibbles(pairs: Tensor, scales: Tensor, qmap: Tensor, shape: torch.Size) -> Tensor:
    """Return float32 values of this shape."""
    codes = nibbles.unpacked(pairs, shape.numel()).view(shape)
    return decode_state(codes, scales, as_byte_map(qmap), BLOCKSIZE)


def as_byte_map(qmap: Tensor) -> Tensor:
    """Return 16 values as a map for codes that each have a byte."""
    return torch.nn.functional.pad(qmap.flatten(), (0, CODE_SIZE - qmap.numel()))


def encode_nibbles(values: Tensor, *, is_square: bool) -> tuple[Tensor, Tensor]:
    """Return the nearest 4-bit codes, one to a byte, and a scale for each block."""
    count = values.numel()
    blocks = torch.nn.functional.pad(values.flatten(), (0, -count % BLOCKSIZE)).view(-1, BLOCKSIZE)
    scales = blocks.abs().amax(dim=1).clamp(min=SMALLEST_SCALE)
    codes = nibbles.nibble_codes(blocks / scales[:, None], nibbles.HALFWAY, is_square)
    return codes.flatten()[:count].view(values.shape), scales
