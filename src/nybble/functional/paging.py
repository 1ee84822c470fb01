"""Paged tensors: pinned host memory, which a GPU's optimizer kernels read and write directly."""

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

from nybble.singleton import Singleton

FIRST_CUDA_DEVICE = torch.device("cuda", 0)

# What places the state of each paged optimizer. Quantized layers tell these of their inputs.
batch_watchers: weakref.WeakSet[Any] = weakref.WeakSet()


def announce_batch(x: Tensor) -> None:
    """Let paged state make room, if the pass with `x` may need more memory than any before."""
    for watcher in batch_watchers if isinstance(x, Tensor) else ():
        watcher.expect_batch(x.device, x.shape[:-1].numel())


def get_paged(
    *shape: int, dtype: torch.dtype = torch.float32, device: Any = FIRST_CUDA_DEVICE
) -> Tensor:
    """Return zeros of `shape` and `dtype`, a CPU tensor that the GPU `device` can reach."""
    device = torch.device(device)
    is_pinned = device.type != "cpu" and torch.accelerator.is_available()
    return mark_paged(torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=is_pinned), device)


def mark_paged(tensor: Tensor, device: torch.device) -> Tensor:
    """Give `tensor` the attributes by which bitsandbytes' callers know paged state."""
    vars(tensor).update(is_paged=True, page_deviceid=device.index or 0)
    return tensor


def prefetch_tensor(A: Tensor, to_cpu: bool = False) -> None:
    """With `to_cpu`, wait until the GPU has finished with `A`, which is from `get_paged`.

    The GPU needs no prefetch.
    """
    if not getattr(A, "is_paged", False):
        raise ValueError("only a tensor from get_paged can be prefetched")
    if to_cpu and A.is_pinned():
        torch.accelerator.synchronize(vars(A)["page_deviceid"])


class GlobalPageManager(Singleton):
    """Knows the paged state of all optimizers, and keeps none of it alive."""

    def __init__(self) -> None:
        self.initialize()

    def initialize(self) -> None:
        """Forget every tensor."""
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @property
    def paged_tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    def register(self, tensor: Tensor) -> None:
        """List a tensor from `get_paged` in `paged_tensors`, for as long as it lives."""
        self._tensors[id(tensor)] = tensor

    def prefetch_all(self, to_cpu: bool = False) -> None:
        """Call `prefetch_tensor` on each of `paged_tensors`."""
        for tensor in self.paged_tensors:
            prefetch_tensor(tensor, to_cpu)


@torch.no_grad()
def elementwise_func(
    func_name: str, A: Tensor, B: Tensor | None, value: float, prefetch: bool = True
) -> None:
    """In place: "fill" `A` with `value`, number it by "arange", or "_mul" it by `B`.

    `A` has any shape and dtype, and `B` broadcasts to it.
    """
    for tensor in (A, B):
        if tensor is not None and getattr(tensor, "is_paged", False):
            prefetch_tensor(tensor, to_cpu=True)
    if func_name == "fill":
        A.fill_(value)
    elif func_name == "arange":
        A.copy_(torch.arange(A.numel(), device=A.device).view(A.shape))
    elif func_name == "_mul" and B is not None:
        A.mul_(B.to(A.device))
    else:
        raise ValueError(f"func_name must be fill, arange, or _mul with a B, got {func_name!r}")


def fill(A: Tensor, value: float, device: Any = None, prefetch: bool = True) -> None:
    """Set each element of `A`, of any shape and dtype, to `value`."""
    elementwise_func("fill", A, None, value)


def arange(A: Tensor, device: Any = None) -> None:
    """Number the elements of `A`, of any shape and dtype, from 0 in row-major order."""
    elementwise_func("arange", A, None, 0)


def _mul(A: Tensor, B: Tensor, device: Any = None) -> None:
    """Multiply `A`, of any shape and dtype, in place by `B`, which broadcasts to it."""
    elementwise_func("_mul", A, B, 0)


def get_ptr(A: Tensor | None) -> ctypes.c_void_p | None:
    """Return the address of `A`, of any shape and dtype, or None for None."""
    return None if A is None else ctypes.c_void_p(A.data_ptr())
