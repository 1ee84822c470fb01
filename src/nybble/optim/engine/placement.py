"""Where state lies. That of a paged optimizer leaves the GPU for pinned memory when room is short.

PyTorch cannot ask for memory back in the middle of a pass. So each step looks at the most that has
been allocated so far, and keeps on the GPU only as much state as would have fitted beside it.
Between steps, state leaves when a quantized layer gets a larger batch than any before.
"""

import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.formats.state.codecs import CODECS
from nybble.functional.paging import GlobalPageManager, batch_watchers, get_paged, mark_paged

State = dict[str, Any]

MIN_PAGED_SIZE = 100_000
NEARLY_FULL = 0.8  # the rest is for fragments, and for needs that nothing announces
_GPU_TYPES = ("cuda", "xpu")
_PAGED_KINDS = "state", *(codec.scales_name for codec in CODECS.values() if codec.blocksize)
_PAGED_KEYS = [f"{kind}{number}" for number in (1, 2, 3) for kind in _PAGED_KINDS]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _peak(device: torch.device) -> int:
    # `max_memory_allocated` would first flatten and sort all the statistics, at every step.
    stats = torch.get_device_module(device).memory_stats_as_nested_dict(device)
    return stats["allocated_bytes"]["all"]["peak"]


def _allocated(device: torch.device) -> int:
    return torch.get_device_module(device).memory_allocated(device)


def _capacity(device: torch.device) -> float:
    """What PyTorch could allocate at most, beside other processes and under its own limit."""
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    allowed = total * module.get_per_process_memory_fraction(device)
    return min(free + module.memory_reserved(device), allowed)


@dataclasses.dataclass
class _Gpu:
    """Bytes of one GPU's memory, and rows of the batches that it has had."""

    peak: int = 0  # as last read
    needed: int = 0  # the most that everything but the state has taken
    held: int = 0  # by the state
    limit: float = 0  # of `held`; nothing is known of a training pass before the first step
    is_settled: bool = False
    rows: int = 1  # the most so far in a pass with gradients
    known_rows: int = 1  # that, when `needed` was read
    expected_rows: int = 1  # for which room has been made since


class Placer:
    def __init__(self, is_paged: bool) -> None:
        self.is_paged = is_paged
        self.stays_out = os.environ.get("NYBBLE_PAGE_OUT") == "1"
        self._gpus: defaultdict[torch.device, _Gpu] = defaultdict(_Gpu)
        self._states: Mapping[Tensor, State] = {}
        if is_paged:
            batch_watchers.add(self)

    def pages(self, param: Tensor) -> bool:
        return self.is_paged and param.device.type in _GPU_TYPES and param.numel() >= MIN_PAGED_SIZE

    def zeros(self, param: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not self.pages(param):
            return torch.zeros(shape, dtype=dtype, device=param.device)
        gpu, size = self._gpus[param.device], torch.Size(shape).numel() * dtype.itemsize
        gpu.is_settled, fits = False, gpu.held + size <= gpu.limit
        tensor = _new(shape, dtype, param.device, on_gpu=fits)
        gpu.held += size * _is_on(param.device, tensor)
        return tensor

    def place_loaded(self, state: State, param: Tensor) -> None:
        """What can be paged waits on the host: the pass before the first step may need the room."""
        self._gather(state, param)
        for key in self._paged_keys(state, param):
            state[key] = _moved(state[key], param.device, on_gpu=False)

    def place_all(self, params: Iterable[Tensor], states: Mapping[Tensor, State]) -> None:
        for param in params:
            self._gather(states.get(param, {}), param)
            if self.pages(param):
                self._gpus[param.device].is_settled = False
        self.follow_demand(states)

    def follow_demand(self, states: Mapping[Tensor, State]) -> None:
        """Move paged state if the GPU's other uses have grown, or the state itself."""
        self._states = states
        for device, gpu in self._gpus.items():
            peak = gpu.peak if self.stays_out else _peak(device)
            # An old peak holds state that may have left since.
            if peak != gpu.peak and peak - gpu.held > gpu.needed:
                gpu.needed, gpu.is_settled = peak - gpu.held, False
            gpu.peak, gpu.known_rows, gpu.expected_rows = peak, gpu.rows, gpu.rows
            if not gpu.is_settled:
                self._settle(device, gpu, gpu.needed)

    def expect_batch(self, device: torch.device, rows: int) -> None:
        """Make room for the worst, which is attention's square. The next step measures again."""
        if device.type not in _GPU_TYPES:
            return
        gpu = self._gpus[device]
        if torch.is_grad_enabled():
            gpu.rows = max(gpu.rows, rows)
        if gpu.held and rows > gpu.expected_rows and not is_capturing():
            at_rest, gpu.expected_rows = _allocated(device) - gpu.held, rows
            growth = max(gpu.needed - at_rest, 0) * (rows / gpu.known_rows) ** 2
            if gpu.held > NEARLY_FULL * _capacity(device) - at_rest - growth:
                with torch.inference_mode(False):
                    self._settle(device, gpu, at_rest + growth)
                gpu.is_settled = False

    def _settle(self, device: torch.device, gpu: _Gpu, needed: float) -> None:
        gpu.limit = 0 if self.stays_out else NEARLY_FULL * _capacity(device) - needed
        gpu.held, gpu.is_settled, states = 0, True, self._states
        # Subclasses may keep entries of their own, under keys that are no parameters.
        for param in (key for key in states if getattr(key, "device", None) == device):
            for key in self._paged_keys(state := states[param], param):
                fits = gpu.held + state[key].nbytes <= gpu.limit
                state[key] = _moved(state[key], device, on_gpu=fits)
                gpu.held += state[key].nbytes * _is_on(device, state[key])

    def _paged_keys(self, state: State, param: Tensor) -> list[str]:
        keys = _PAGED_KEYS if self.pages(param) else []
        return [key for key in keys if type(state.get(key)) is Tensor]

    def _gather(self, state: State, param: Tensor) -> None:
        """Bring all that is never paged to the parameter's device."""
        for key in state.keys() - {"step", *self._paged_keys(state, param)}:
            if type(state[key]) is Tensor:
                state[key] = state[key].to(param.device)


def _is_on(device: torch.device, tensor: Tensor) -> bool:
    return tensor.device == device and not tensor.is_pinned()


def _new(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, on_gpu: bool) -> Tensor:
    tensor = None
    if on_gpu:
        with contextlib.suppress(torch.OutOfMemoryError):  # the free memory may be in fragments
            tensor = mark_paged(torch.zeros(shape, dtype=dtype, device=device), device)
    if tensor is None:
        tensor = get_paged(*shape, dtype=dtype, device=device)
    GlobalPageManager.get_instance().register(tensor)
    return tensor


def _moved(tensor: Tensor, device: torch.device, on_gpu: bool) -> Tensor:
    is_in_place = _is_on(device, tensor) if on_gpu else tensor.is_pinned()
    if is_in_place and getattr(tensor, "is_paged", False):
        return tensor
    moved = _new(tensor.shape, tensor.dtype, device, on_gpu)
    if tensor.is_pinned():
        torch.accelerator.synchronize(device)  # a step may still be writing to it
    return moved.copy_(tensor)
