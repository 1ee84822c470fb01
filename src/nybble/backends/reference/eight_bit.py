"""Large products on the 8-bit tensor cores."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nybble.backends.nvidia import capability
from nybble.backends.reference.four_bit import dequantize_4bit
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
TINY = 2.0**-100  # stands for a smaller scale, whose reciprocal could overflow


def has_fp8(device: torch.device) -> bool:
    return capability(device) >= 89


def _codes(values: Tensor, scales: Tensor, to_fp8: bool) -> Tensor:
    scaled = values * ((FP8_MAX if to_fp8 else 127) / scales.clamp(min=TINY))[:, None]
    return scaled.to(FP8).view(torch.int8) if to_fp8 else scaled.add_(0.5).floor_().to(torch.int8)


def fp8_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(1)
    return _codes(values, scales, True), scales


def recode_4bit(
    weights: Sequence[PackedWeight], to_fp8: bool, transpose: bool, codes: Tensor, scales: Tensor
) -> None:
    heights, codes = [weight.shape[0] for weight in weights], codes.T if transpose else codes
    for weight, out, own in zip(weights, codes.split(heights), scales.split(heights), strict=True):
        values, stored = scales.new_empty(weight.shape), Scales.of(weight)
        dequantize_4bit(weight, values.dtype, values)
        blocks = torch.arange(stored.absmax.numel(), device=values.device)
        torch.amax(stored.decode(blocks).abs().view(len(own), -1), 1, out=own)
        out.copy_(_codes(values, own, to_fp8))


def fp8_product(
    x: Tensor, steps: Tensor, codes: Tensor, scales: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return `steps[:, None] * (x @ codes.T) * scales`, for two matrices of FP8 codes."""
    a, b = x.view(FP8), codes.view(FP8).T
    scales = steps.new_ones(len(codes)) if scales is None else scales
    if has_fp8(x.device) and (b.shape[0] | b.shape[1]) % 16 == 0:
        rowwise = functional.ScalingType.RowWise
        return functional.scaled_mm(a, b, steps[:, None], rowwise, scales[None], rowwise).to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        return (a.float() @ b.float()).mul_(steps[:, None]).mul_(scales).to(dtype)


def fp8_linear(x: Tensor, codes: Tensor, scales: Tensor, by_column: bool, out: Tensor) -> None:
    x = x.detach().float()
    rounded, largest = fp8_rows(x * scales if by_column else x)
    others = None if by_column else scales
    out.copy_(fp8_product(rounded, largest / FP8_MAX**2, codes, others, out.dtype))


def fp8_linear_4bit(
    x: Tensor, weights: Sequence[PackedWeight], transpose: bool, out: Tensor
) -> None:
    codes = x.new_empty((out.shape[1], x.shape[1]), dtype=torch.int8)
    scales = x.new_empty(codes.shape[not transpose], dtype=torch.float32)
    recode_4bit(weights, True, not transpose, codes, scales)
    fp8_linear(x, codes, scales, not transpose, out)


KERNELS = (recode_4bit, fp8_linear, fp8_linear_4bit)
