"""The float weights of a model, one at a time, whether they are in memory or left on disk."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nybble.formats.weight import check_finite
from nybble.models.quantize.selection import Target, is_conv1d


class Weights:
    """`on_disk` has, for modules whose parameters are on the meta device, readers by name."""

    def __init__(
        self, on_disk: dict[nn.Module, Mapping[str, Tensor]] | None = None, device: Any = None
    ) -> None:
        self._on_disk, self._device = on_disk or {}, device
        self._pinned: dict[tuple[nn.Module, str], Tensor] | None = None

    @contextlib.contextmanager
    def read_often(self) -> Iterator[None]:
        """Meanwhile, keep what goes to a GPU in pinned memory, while half the host's is free."""
        self._pinned = {} if torch.device(self._device or "cpu").type == "cuda" else None
        try:
            yield
        finally:
            self._pinned = None

    def read(self, module: nn.Module, attribute: str) -> Tensor:
        held: Any = module._parameters[attribute]
        if not held.is_meta or module not in self._on_disk:
            return held.detach()
        if self._pinned is not None and (module, attribute) not in self._pinned and _has_room():
            self._pinned[module, attribute] = self._on_disk[module][attribute].pin_memory()
        if (pinned := (self._pinned or {}).get((module, attribute))) is not None:
            return pinned.to(self._device, non_blocking=True).to(held.dtype)
        return self._on_disk[module][attribute].to(self._device, held.dtype)

    def device_of(self, target: Target) -> torch.device:
        return self._device if target.module in self._on_disk else target.weight.device

    def values_of(self, target: Target) -> Tensor:
        """Return the weight, having checked it; that of a linear layer as [out, in]."""
        values, name = self.read(target.module, target.attribute), target.name or "the model"
        if values.is_meta:
            raise ValueError(f"cannot quantize the weight of {name}: it is on the meta device")
        if values.numel():
            check_finite(torch.stack(values.aminmax()), f"the weight of {name}")
        return values.T if is_conv1d(target.module) else values

    def check(self, target: Target) -> None:
        """Raise now what `values_of` would raise later, if that costs no reading."""
        if target.module not in self._on_disk:
            self.values_of(target)


def _has_room() -> bool:
    import psutil

    memory = psutil.virtual_memory()
    return 2 * memory.available > memory.total
