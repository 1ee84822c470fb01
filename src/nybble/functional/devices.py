"""Questions about devices."""

from collections.abc import Iterable

import torch
from torch import Tensor

from nybble.internals import pytorch


def is_on_gpu(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether the tensors, of any shape and dtype, are on a GPU.

    It raises if they are on different devices. None, and paged tensors, which every device can
    reach, are passed over.
    """
    placed = [item for item in tensors if item is not None and not getattr(item, "is_paged", False)]
    if len({item.device for item in placed}) > 1:
        places = ", ".join(f"{tuple(item.shape)} on {item.device}" for item in placed)
        raise RuntimeError(f"the tensors must be on one device, got {places}")
    return all(item.device.type not in ("cpu", "meta") for item in placed)


def pre_call(device: torch.device | str | int | None) -> torch.device | None:
    """Make the GPU `device` current, and return the one that was. The ops do this themselves."""
    device = torch.device("cpu" if device is None else device)
    if device.type == "cpu":
        return None
    previous = torch.device(device.type, torch.accelerator.current_device_index())
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)
    return previous


def post_call(prev_device: torch.device | str | int | None) -> None:
    """Undo `pre_call`, given what it returned."""
    pre_call(prev_device)


def has_avx512bf16() -> bool:
    """Return whether this CPU has the AVX-512 bfloat16 instructions."""
    return pytorch.has_avx512bf16()
