"""Int8 with one scale for each vector or for the tensor, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ABSMAX_TYPES = ("linear", "vector", "row", "truncated-vector")
_ZEROPOINT_TYPES = ("zeropoint", "row-zeropoint", "vector-zeropoint")
_TRUNCATION = 0.7


def _check_type(quant_type: str) -> None:
    known = _ABSMAX_TYPES + _ZEROPOINT_TYPES
    if quant_type not in known:
        raise ValueError(f"quant_type must be one of {', '.join(known)}, got {quant_type!r}")


def vectorwise_quant(
    x: Tensor, dim: int | list[int] | tuple[int, ...] = 1, quant_type: str = "vector"
) -> tuple[Tensor, Tensor]:
    """Return codes and float32 scales, which keep the reduced dimensions. `x` is not changed.

    "vector" and "row" give int8 against the absmax over `dim`, "truncated-vector" against 0.7 of
    it, and "linear" against that of the tensor. The "zeropoint" types spread the range over 255
    steps, for the tensor or over `dim`, and give float32 codes.
    """
    _check_type(quant_type)
    values = x.detach().float()
    whole = quant_type in ("linear", "zeropoint")

    def largest(tensor: Tensor) -> Tensor:
        return tensor.max() if whole else tensor.amax(dim, keepdim=True)

    if quant_type in _ABSMAX_TYPES:
        scales = largest(values.abs()) * (_TRUNCATION if quant_type == "truncated-vector" else 1)
        codes = (values / scales * 127).nan_to_num(0).round().clamp(-127, 127)
        return codes.to(torch.int8), scales
    lowest = -largest(-values)
    spread = largest(values) - lowest
    scales = 255 / torch.where(spread == 0, 1.0, spread)
    zero_point = (scales * lowest).round()
    return (scales * values - zero_point).round() + zero_point, scales


def vectorwise_dequant(xq: Tensor, max1: Tensor, quant_type: str = "vector") -> Tensor:
    """Undo `vectorwise_quant`, given its codes and scales; float32 in the shape of `xq`."""
    _check_type(quant_type)
    return xq.float() * (max1 / 127) if quant_type in _ABSMAX_TYPES else xq.float() / max1


def _for_matrix(scales: Tensor, xq: Tensor) -> Tensor:
    return scales.squeeze(0).float() if scales.dim() == 3 and xq.dim() == 2 else scales.float()


def vectorwise_mm_dequant(
    xq: Tensor, S1: Tensor, S2: Tensor, dtype: torch.dtype = torch.half, quant_type: str = "vector"
) -> Tensor:
    """Scale the product `xq` of two results of `vectorwise_quant` by their scales.

    `xq` is int32 [..., N], and `S1` and `S2` broadcast to it. The result has its shape, in `dtype`.
    """
    _check_type(quant_type)
    first, second = _for_matrix(S1, xq), _for_matrix(S2, xq)
    if quant_type in _ABSMAX_TYPES:
        return (xq.float() * (first / 127) * (second / 127)).to(dtype)
    return (xq.float() / first / (second.mT if quant_type == "vector-zeropoint" else second)).to(
        dtype
    )


def dequant_min_max(
    xq: Tensor,
    A: Tensor,
    B: Tensor,
    SA: Sequence[Tensor],
    SB: Tensor,
    dtype: torch.dtype = torch.half,
) -> Tensor:
    """Scale the product of min-max codes of `A`, with `SA = (minimum, half range)`, and `B.T`.

    `xq` is int32 [M, N], `B` is [N, K] and `SB` its row scales. The result is [M, N] in `dtype`.
    """
    scales = _for_matrix(SB, xq)
    scaled = xq.float() * ((scales.T if scales.dim() == 2 else scales) / 127) * (SA[1] / 127)
    return (scaled + B.float().sum(dim=-1) * (SA[0] + SA[1])).to(dtype)
