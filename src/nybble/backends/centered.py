"""Quantizing values less their mean, for backends that leave the mean to PyTorch."""

import torch
from torch import Tensor

from nybble.backends import Planner
from nybble.backends.plan import Operand, Plan, in_pytorch

LARGEST_SUM = torch.finfo(torch.float32).max


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def _center(values: Tensor, code: Tensor, code_copy: Tensor, offset: Tensor, out: Tensor) -> None:
    code_copy.copy_(code.detach())
    values = values.detach()
    # In float32, the order of the sum would show, and with it the number of threads.
    total = values.sum(dtype=torch.float64 if has_float64(values.device) else torch.float32)
    offset.copy_(torch.where(total.abs() <= LARGEST_SUM, total * (1 / max(values.numel(), 1)), 0))
    torch.sub(values, offset, out=out)


def center_and_quantize(
    quantize: Planner, plan: Plan, values: Operand, code: Operand, blocksize: int, *outs: Operand
) -> None:
    """`quantize` is the backend's planner of `quantize_blockwise`."""
    code_copy, codes, absmax, offset = outs
    centered = plan.temporary(values.shape, values.dtype)
    operands = values, code, code_copy, offset, centered
    plan.prologue.append(in_pytorch("the mean in PyTorch", _center, *operands))
    if values.numel():
        quantize(plan, centered, code, blocksize, None, codes, absmax)
