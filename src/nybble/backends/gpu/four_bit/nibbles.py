"""Decoding packed 4-bit codes in registers: PTX for NVIDIA GPUs, and its portable twin.

The PTX holds the table as byte planes (all low bytes, all next bytes, ...) of four registers each.
`prmt` looks up four codes in half a plane at once, a third `prmt` chooses between the halves by
each code's top bit, and more of them interleave the planes into values. That fills the integer
unit, so shifts are written as multiplications, which run elsewhere.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from nybble.formats.four_bit import TABLES


@functools.cache
def byte_decoder(quant_type: str, dtype: torch.dtype, has_ptx: bool) -> Any:
    """Return the constant for `decode_bytes`: PTX where that can run, else the table."""
    return _bytes_ptx(byte_planes(quant_type, dtype)) if has_ptx else TABLES[quant_type]


@functools.cache
def word_decoder(quant_type: str, dtype: torch.dtype, has_ptx: bool) -> Any:
    """Return the constant for `decode_words`: PTX where that can run, else the table."""
    return _words_ptx(byte_planes(quant_type, dtype), dtype) if has_ptx else TABLES[quant_type]


@triton.jit
def decode_bytes(packed: tl.tensor, DECODER: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the table values of uint8 `packed` as DTYPE, with a new last axis for the pair."""
    if not is_ptx(DECODER):
        values = _look_up(packed, DECODER).to(DTYPE)
    elif tl.float32 == DTYPE:
        pairs = tl.inline_asm_elementwise(DECODER, "=l,=l,=l,=l,r", [packed], tl.uint64, True, 4)
        values = _halves(pairs, tl.uint32).to(DTYPE, bitcast=True)
    else:
        pairs = tl.inline_asm_elementwise(DECODER, "=r,=r,=r,=r,r", [packed], tl.uint32, True, 4)
        values = _halves(pairs, tl.uint16).to(DTYPE, bitcast=True)
    return values


@triton.jit
def decode_words(
    words: tl.tensor, lane: tl.tensor, scales: tl.tensor, DECODER: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Return the 16 scaled values of each uint64 in `words` [a, b, c, 1], as [a, b, c, 2, 4, 2].

    `lane` is 0 to 3 along the last axis. A tensor core gives lane `t` the bytes `t` and `t + 4`
    of a word; having each lane pick them from the whole word keeps the loads wide.
    """
    if is_ptx(DECODER):
        twice = scales.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001
        operands = [words, lane * 0x11 + 0x40, twice]
        fours = tl.inline_asm_elementwise(DECODER, "=l,l,r,r", operands, tl.uint64, True, 1)
        pairs = _halves(fours, tl.uint32).permute(0, 1, 2, 4, 3)
        values = _halves(pairs, tl.uint16).to(DTYPE, bitcast=True)
    else:
        packed = _halves(words >> (8 * lane).to(tl.uint64), tl.uint32).permute(0, 1, 2, 4, 3)
        values = _look_up(packed.to(tl.uint8), DECODER) * scales[:, :, :, :, None, None]
        values = values.to(DTYPE)
    return values


@triton.constexpr_function
def is_ptx(decoder: Any) -> bool:
    return isinstance(decoder, str)


@triton.jit
def _halves(wide: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.join(wide.to(HALF), (wide >> HALF.primitive_bitwidth).to(HALF))


@triton.jit
def _look_up(packed: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    return _select(tl.join(packed >> 4, packed & 15), TABLE, 0, 8)


@triton.jit
def _select(
    codes: tl.tensor, TABLE: tl.constexpr, FIRST: tl.constexpr, BIT: tl.constexpr
) -> tl.tensor:
    if BIT == 0:
        values = tl.full(codes.shape, TABLE[FIRST], tl.float32)
    else:
        high = _select(codes, TABLE, FIRST + BIT, BIT // 2)
        values = tl.where(codes & BIT != 0, high, _select(codes, TABLE, FIRST, BIT // 2))
    return values


def byte_planes(quant_type: str, dtype: torch.dtype) -> list[list[int]]:
    return planes_of(TABLES[quant_type], dtype)


def planes_of(levels: Sequence[float], dtype: torch.dtype) -> list[list[int]]:
    table = torch.tensor(levels, dtype=dtype, device="cpu")
    return table.view(torch.uint8).view(16, -1).T.contiguous().view(torch.uint32).tolist()


def _prepare(planes: list[list[int]]) -> list[str]:
    """From the eight nibbles of `codes`: `index`, their low bits, and `pick`, their top bits."""
    return [
        # prmt takes one immediate. A 1 that the assembler cannot see through keeps the other
        # constant in a register; otherwise it is moved there anew for each use.
        "mov.u32 one, %lanemask_eq",
        "popc.b32 one, one",
        *(
            f"xor.b32 held{2 * plane + half}, one, {words[2 * half] ^ 1:#x}"
            for plane, words in enumerate(planes)
            for half in (0, 1)
        ),
        "and.b32 index, codes, 0x77777777",
        # pick = (codes - index) >> 1 | byte positions
        "neg.s32 a, one",
        "mad.lo.s32 pick, index, a, codes",
        "shl.b32 a, one, 31",
        "mad.hi.u32 pick, pick, a, 0x32103210",
    ]


def _two_pairs(planes: list[list[int]], first: str, second: str) -> list[str]:
    """Decode the low four nibbles of `index` and `pick` into two pairs of values."""
    lines = []
    for plane, words in enumerate(planes):
        lines += [
            f"prmt.b32 a, held{2 * plane}, {words[1]:#x}, index",
            f"prmt.b32 b, held{2 * plane + 1}, {words[3]:#x}, index",
            f"prmt.b32 plane{plane}, a, b, pick",
        ]
    # A plane now holds a byte of four values, the odd one of each pair first.
    for pair, order in ((first, "0x4051"), (second, "0x6273")):
        if len(planes) == 2:
            lines.append(f"prmt.b32 {pair}, plane0, plane1, {order}")
        else:
            lines += [
                f"prmt.b32 a, plane0, plane1, {order}",
                f"prmt.b32 b, plane2, plane3, {order}",
                "prmt.b32 c, a, b, 0x5410",
                "prmt.b32 d, a, b, 0x7632",
                f"mov.b64 {pair}, {{c, d}}",
            ]
    return lines


def _block(*lines: str) -> str:
    registers = ".reg .b32 codes, one, index, pick, a, b, c, d, held<8>, plane<4>"
    return "{" + "; ".join([registers, *lines]) + ";}"


def _bytes_ptx(planes: list[list[int]]) -> str:
    return _block(
        "mov.b32 codes, $4",
        *_prepare(planes),
        *_two_pairs(planes, "$0", "$1"),
        "dp2a.lo.u32.u32 index, index, 0x100, 0",  # >> 16
        "dp2a.lo.u32.u32 pick, pick, 0x100, 0",
        *_two_pairs(planes, "$2", "$3"),
    )


def _words_ptx(planes: list[list[int]], dtype: torch.dtype) -> str:
    pair = "bf16x2" if dtype == torch.bfloat16 else "f16x2"
    return _block(
        "mov.b64 {a, b}, $1",
        "prmt.b32 codes, a, b, $2",
        *_prepare(planes),
        *_two_pairs(planes, "c", "d"),
        "mov.b32 a, 0x80008000",  # adding -0 changes nothing; Ampere has no plain bf16 multiply
        f"fma.rn.{pair} c, c, $3, a",
        f"fma.rn.{pair} d, d, $3, a",
        "mov.b64 $0, {c, d}",
    )
