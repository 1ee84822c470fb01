"""Kernels. A backend is a package whose `load()` returns a `Backend` or raises `BackendError`.

A kernel has its op's name and arguments, followed by the output tensors, which it fills. The op
has checked them: all are contiguous and on one device, and their sizes agree.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable

from torch import Tensor

Kernel = Callable[..., None]
# What a kernel's `bind` returns; see `ops/shortcuts.py`.
Repeat = Callable[[Tensor, Tensor | None], Tensor]
ANY_BATCH = 512


@dataclasses.dataclass(frozen=True)
class Backend:
    description: str
    device_types: Collection[str] | None  # None: any device
    kernels: dict[str, Kernel]

    def runs_on(self, device_type: str) -> bool:
        return self.device_types is None or device_type in self.device_types


def by_name(kernels: Iterable[Kernel]) -> dict[str, Kernel]:
    return {kernel.__name__: kernel for kernel in kernels}
