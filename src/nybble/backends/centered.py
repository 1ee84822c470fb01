"""Quantizing values less their mean, for backends that leave the mean to PyTorch."""

import torch
from torch import Tensor

from nybble.backends import Kernel

LARGEST_SUM = torch.finfo(torch.float32).max


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def center_and_quantize(
    quantize_blockwise: Kernel,
    values: Tensor,
    code: Tensor,
    blocksize: int,
    code_copy: Tensor,
    codes: Tensor,
    absmax: Tensor,
    offset: Tensor,
) -> None:
    code_copy.copy_(code.detach())
    if not values.numel():
        offset.zero_()
        return
    values = values.detach()
    # In float32, the order of the sum would show, and with it the number of threads.
    total = values.sum(dtype=torch.float64 if has_float64(values.device) else torch.float32)
    offset.copy_(torch.where(total.abs() <= LARGEST_SUM, total * (1 / values.numel()), 0))
    quantize_blockwise(values - offset, code, blocksize, None, codes, absmax)
