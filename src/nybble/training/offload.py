"""Keeping the inputs of checkpointed blocks in pinned host memory.

A second stream copies a block's input out while the block runs. In the backward pass it brings the
next one back while a block is computed again.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    return module.Stream() if device.type == "cpu" else module.Stream(device)


class _Parked:
    def __init__(self, tensor: Tensor, before: "_Parked | None") -> None:
        self._device, self._before = tensor.device, before and weakref.ref(before)
        # The tensor on the device, while the second stream may be reading or writing it.
        self._in_flight: Tensor | None = tensor.detach()
        self._host = tensor.new_empty(tensor.shape, device="cpu", pin_memory=not tensor.is_cpu)
        self._copy(self._host, self._in_flight)

    def _streams(self) -> tuple[Any, Any]:
        main = torch.get_device_module(self._device).current_stream(self._device)
        return main, _side_stream(self._device)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        main, side = self._streams()
        side.wait_stream(main)  # for the source's values, and for the target's earlier users
        with torch.get_device_module(self._device).stream(side):
            target.copy_(source, non_blocking=True)

    def release(self) -> Any:
        """Let the main stream wait for the copy, after which it may use or reuse the memory."""
        tensor, self._in_flight = self._in_flight, None
        if tensor is not None:
            main, side = self._streams()
            main.wait_stream(side)
        return tensor

    __del__ = release

    def _fetch(self) -> None:
        if self._in_flight is None:
            self._in_flight = self._host.new_empty(self._host.shape, device=self._device)
            self._copy(self._in_flight, self._host)

    def take(self) -> Tensor:
        self._fetch()
        tensor = self.release()
        if self._before and (before := self._before()) is not None:
            before._fetch()
        return tensor


class _Thread(threading.local):
    last: "weakref.ref[_Parked] | None" = None


_thread = _Thread()


def _park(tensor: Tensor) -> Any:
    if not tensor.numel():  # a checkpoint saves an empty one too
        return tensor
    if (before := _thread.last() if _thread.last else None) is not None:
        before.release()
    _thread.last = weakref.ref(parked := _Parked(tensor, before))
    return parked


def offloading() -> Any:
    """Return a context in which the tensors that autograd saves go to the host."""
    return torch.autograd.graph.saved_tensors_hooks(
        _park, lambda saved: saved if isinstance(saved, Tensor) else saved.take()
    )
