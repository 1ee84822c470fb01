"""Autocast for products that PyTorch's own lists do not know."""

import torch
from torch import Tensor


def autocast_input(x: Tensor) -> Tensor:
    """Cast `x` as autocast would for `torch.nn.functional.linear`."""
    if x.is_meta or not x.is_floating_point():
        return x
    device_type = x.device.type
    if not (
        torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    ):
        return x
    return x.to(torch.get_autocast_dtype(device_type))
