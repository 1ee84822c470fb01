"""Rounding panels on a GPU. Each takes hundreds of tiny kernels, so a CUDA graph replays them."""

import dataclasses
import threading

import torch
from torch import Tensor

from nybble.formats.grid import Grid, Panel


@dataclasses.dataclass
class _Recorder:
    """What graphs share, since each stream keeps a workspace, and each pool its memory."""

    stream: torch.cuda.Stream
    last: torch.cuda.CUDAGraph | None = None  # which keeps the pool alive
    most_rows: int = 0


class _Recorders(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, _Recorder] = {}


_recorders = _Recorders()


class PanelGraph:
    """Takes the place of `grid.round_panel`, which must not wait for the device."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._graph = grid, torch.cuda.CUDAGraph()
        self._held: Panel | None = None

    def __call__(self, panel: Panel) -> Tensor:
        """The result is valid until the next call."""
        if self._held is None:
            return self._round_and_record(panel)
        if panel.columns.shape != self._held.columns.shape:
            return self._grid.round_panel(panel)
        for held, given in zip(self._held, panel, strict=True):
            held.copy_(given)
        self._graph.replay()
        panel.weights.copy_(self._held.weights)
        return self._ranks

    def _round_and_record(self, panel: Panel) -> Tensor:
        self._held, device = Panel._make(map(torch.clone, panel)), panel.weights.device
        if device not in _recorders.by_device:
            _recorders.by_device[device] = _Recorder(torch.cuda.Stream(device))
        recorder, current = _recorders.by_device[device], torch.cuda.current_stream(device)
        recorder.stream.wait_stream(current)
        with torch.cuda.stream(recorder.stream):
            ranks = self._grid.round_panel(panel)  # which also sets up cuBLAS for this stream
            if panel.weights.shape[1] > recorder.most_rows:
                recorder.most_rows = panel.weights.shape[1]
                torch.cuda.empty_cache()  # the pool will grow, and a capture cannot make room
            pool = recorder.last.pool() if recorder.last else None
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._ranks = self._grid.round_panel(self._held)
            finally:
                self._graph.capture_end()
        recorder.last = self._graph
        current.wait_stream(recorder.stream)
        return ranks
