"""A SYCL library at work on one device: its queue, its temporary memory, and the process's end."""

import atexit
import contextlib
import ctypes
import functools
import os
import threading
from ctypes import POINTER, c_int64, c_void_p
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from nybble.backends.native.library import Library
from nybble.errors import BackendError
from nybble.internals.pytorch import stream_finder


class _Calls:
    """What the call in progress uses. Calls take turns."""

    lock = threading.RLock()
    device = torch.device("cpu")
    temporaries: ClassVar[list[Tensor]] = []
    failure: BaseException | None = None
    is_forked = False


@ctypes.CFUNCTYPE(None, c_int64, c_void_p, POINTER(c_void_p))
def _allocate(size: int, contents: int | None, memory: Any) -> None:
    # PyTorch's allocators are ordered by stream, so the memory can be freed before it is used.
    try:
        if contents is None:
            tensor = torch.empty(size, dtype=torch.uint8, device=_Calls.device)
        else:
            data = bytearray(ctypes.string_at(contents, size))
            tensor = torch.frombuffer(data, dtype=torch.uint8)
            if _Calls.device.type != "cpu":
                tensor = tensor.pin_memory().to(_Calls.device, non_blocking=True)
        _Calls.temporaries.append(tensor)
        memory[0] = tensor.data_ptr()
    except BaseException as error:  # none may pass through C
        _Calls.failure = error


class Queue(ctypes.Structure):
    """The NybbleQueue of `csrc/nybble_sycl.h`."""

    _fields_ = [
        (name, c_int64) for name in ("address", "is_cpu", "matrix_columns", "compute_units")
    ]


class SyclLibrary(Library):
    def __init__(self, path: Path, device: torch.device) -> None:
        self._device = device
        self._queues: dict[int, int] = {}  # by stream
        queues = {"cpu": self._cpu_queue, "cuda": self._cuda_queue, "xpu": self._xpu_queue}
        self._current_queue, self._queue = queues[device.type], Queue()
        self._name: str | None = None
        super().__init__(path, self._described_queue)
        self.symbols.nybble_sycl_set_allocator(_allocate)
        _guard_process(device)

    def call(self, name: str, *args: Any) -> None:
        _refuse_if_forked()
        with _Calls.lock:
            _Calls.device = self._device
            try:
                super().call(name, *args)
            except BackendError:
                if _Calls.failure is None:
                    raise
                raise _Calls.failure from None  # such as torch.OutOfMemoryError
            finally:
                _Calls.temporaries.clear()
                _Calls.failure = None

    def describe_device(self) -> str:
        queue = self.queue()
        units = " with a twin of matrix units" if queue.is_cpu else " with matrix units"
        return f"{self._name}{units if queue.matrix_columns else ''}"

    def queue(self) -> Queue:
        """Return what the kernels know of the device."""
        _refuse_if_forked()
        with _Calls.lock:
            self._described_queue()
        return self._queue

    def _described_queue(self) -> int:
        self._queue.address = self._current_queue()
        if self._name is None:
            name = ctypes.create_string_buffer(256)
            self.call_in(ctypes.addressof(self._queue), "sycl_describe", name, len(name))
            self._name = name.value.decode(errors="replace")
            if os.environ.get("NYBBLE_SYCL_MATRIX_UNITS") == "0":
                self._queue.matrix_columns = 0
        return ctypes.addressof(self._queue)

    def _xpu_queue(self) -> int:
        return torch.xpu.current_stream(self._device).sycl_queue

    def _cuda_queue(self) -> int:
        index = self._device.index
        stream = stream_finder(index)(index)
        if stream in self._queues:
            return self._queues[stream]
        # The SYCL runtime crashes if it meets a stream that is being captured.
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise BackendError(
                "the sycl backend must have run on a stream before a graph is captured on it: "
                "warm up on a stream, and pass that to torch.cuda.graph"
            )
        return self._new_queue(stream, index, stream)

    def _cpu_queue(self) -> int:
        return self._queues.get(0) or self._new_queue(0)

    def _new_queue(self, stream: int, *args: int) -> int:
        queue = c_int64()
        if self._functions[f"sycl_{self._device.type}_queue"](*args, ctypes.byref(queue)):
            raise BackendError(f"SYCL has no device for {self._device}: {self.last_error()}")
        self._queues[stream] = queue.value
        return queue.value


def _refuse_if_forked() -> None:
    if _Calls.is_forked:
        raise BackendError("SYCL cannot run in a forked process; use the 'spawn' start method")


@functools.cache
def _guard_process(device: torch.device) -> None:
    atexit.register(_finish, device)
    os.register_at_fork(after_in_child=lambda: setattr(_Calls, "is_forked", True))


def _finish(device: torch.device) -> None:
    """The runtime crashes if it is torn down while a kernel runs, or a daemon thread calls it."""
    if _Calls.is_forked:
        return
    _Calls.lock.acquire()  # for good: from now on only this thread gets in
    if device.type != "cpu":
        with contextlib.suppress(RuntimeError):  # the device's own errors have had their say
            torch.accelerator.synchronize(device)
