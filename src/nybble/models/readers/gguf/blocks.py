"""ggml's blocks, which keep each group's scale beside its codes, taken apart without loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nybble.formats.groups import pack_bits, unpack_bits
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.grouped import grouped
from nybble.models.readers.stored import finite

Parts = dict[str, Any]  # arguments of `grouped`, but `codes` has a byte for each weight
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _half(two_bytes: Tensor) -> Tensor:
    return two_bytes.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _planes(packed: Tensor, bits: int, run: int) -> Tensor:
    """In each run of bytes, the lowest fields of all come first, then the next ones, and so on."""
    runs = packed.unflatten(1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).flatten(1)


def _plain(bits: int, has_offset: bool) -> Callable[[Tensor], Parts]:
    def read(blocks: Tensor) -> Parts:
        scales, offsets, high, low = blocks.split([2, 2 * has_offset, 4 * (bits - 4), 16], 1)
        codes = _planes(low, 4, 16) | (unpack_bits(high, 1) << 4 if bits == 5 else 0)
        shift = {"offsets": _half(offsets)} if has_offset else {"zero_point": 1 << bits - 1}
        return {"bits": bits, "codes": codes, "scales": _half(scales), **shift}

    return read


def _q8_0(blocks: Tensor) -> Parts:
    scales, signed = blocks.split([2, 32], 1)
    return {"bits": 8, "codes": signed + 128, "scales": _half(scales), "zero_point": 128}


def _nested(bits: int) -> Callable[[Tensor], Parts]:
    def read(blocks: Tensor) -> Parts:
        sizes = [2, 2, 4, 4, 4, 32 * (bits - 4), 128]
        scale, least, scales, minima, rest, high, low = blocks.split(sizes, 1)

        def six_bits(first: Tensor, nibbles: Tensor) -> Tensor:
            return torch.cat([first & 63, first >> 6 << 4 | nibbles], 1).view(torch.int8)

        return {
            "bits": bits,
            "codes": _planes(low, 4, 32) | (_planes(high, 1, 32) << 4 if bits == 5 else 0),
            "scales": six_bits(scales, rest & 15),
            "offsets": six_bits(minima, rest >> 4),
            "outer_scales": _half(scale),
            "outer_offsets": -_half(least),
        }

    return read


def _q6_k(blocks: Tensor) -> Parts:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], 1)
    codes = _planes(low, 4, 64) | _planes(high, 2, 32) << 4
    factors = {"scales": scales.view(torch.int8).clone(), "outer_scales": _half(scale)}
    return {"bits": 6, "codes": codes, "zero_point": 32, **factors}


# With the bytes of a block.
TYPES: dict[str, tuple[int, Callable[[Tensor], Parts]]] = {
    "Q4_0": (18, _plain(4, False)),
    "Q4_1": (20, _plain(4, True)),
    "Q5_0": (22, _plain(5, False)),
    "Q5_1": (24, _plain(5, True)),
    "Q8_0": (34, _q8_0),
    "Q4_K": (144, _nested(4)),
    "Q5_K": (176, _nested(5)),
    "Q6_K": (210, _q6_k),
}
_PIECE = 1 << 22  # bytes that are taken apart at a time, which bounds the temporaries


def packed_matrix(name: str, kind: str, rows: Tensor) -> PackedWeight:
    """`rows` has the bytes of each row of a matrix of the type `kind`."""
    (size, read), pieces = TYPES[kind], []
    for piece in rows.split(max(_PIECE // rows.shape[1], 1)):
        parts = read(piece.reshape(-1, size))
        bits, zero_point = parts.pop("bits"), parts.pop("zero_point", 0)
        parts = {key: x.reshape(len(piece), -1) for key, x in parts.items()}
        columns = (codes := parts["codes"]).shape[1]
        if bits < 8:
            parts["codes"] = pack_bits(codes & 15, 4)
        if bits % 4:
            parts["high_bits"] = pack_bits(codes >> 4, bits - 4)
        pieces.append(parts)
    tensors = {key: torch.cat([parts[key] for parts in pieces]) for key in pieces[0]}
    for tensor in filter(Tensor.is_floating_point, tensors.values()):
        finite(name, tensor)
    group_size = columns // tensors["scales"].shape[1]
    return grouped((len(rows), columns), bits, group_size, False, zero_point, **tensors)
