"""Loading and launching a compiled kernel through the CUDA driver, on PyTorch's current stream."""

import ctypes
import functools
import struct
from collections.abc import Callable

import torch

from nybble.errors import BackendError

_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_BYTES = 8
# A CUlaunchAttribute that lets the kernel start before the previous one ends.
_EARLY_START = ctypes.create_string_buffer(struct.pack("i4xi60x", 6, 1))
# A CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number.
_CONFIG = struct.Struct("7IPPI4x")
_ADDRESSES = struct.Struct("PP")


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise BackendError(f"the CUDA driver cannot be loaded ({error})") from error


def _check(status: int) -> None:
    if status:
        cause = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(cause))
        raise BackendError(f"CUDA error {status}: {(cause.value or b'unknown').decode()}")


def ensure_context(device_index: int) -> None:
    """A new thread has no context until PyTorch first needs one there."""
    context = ctypes.c_void_p()
    _check(_library().cuCtxGetCurrent(ctypes.byref(context)))
    if not context:
        _check(_library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device_index))
        _check(_library().cuCtxSetCurrent(context))


class Kernel:
    """A kernel whose one parameter is a struct. Its device must be the current one.

    It may start early, so it must run `griddepcontrol.wait` before it touches any tensor.
    """

    def __init__(
        self, device_index: int, code: bytes, name: str, threads: int, shared_bytes: int
    ) -> None:
        self._device_index = device_index
        self._block = threads, 1, 1, shared_bytes
        self._function, module, driver = ctypes.c_void_p(), ctypes.c_void_p(), _library()
        ensure_context(device_index)
        _check(driver.cuModuleLoadData(ctypes.byref(module), code))
        _check(driver.cuModuleGetFunction(ctypes.byref(self._function), module, name.encode()))
        _check(driver.cuFuncSetAttribute(self._function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))

    def launcher(self, blocks: int, fixed: bytes) -> Callable[[int, int], None]:
        """Return a function that launches with a struct of two addresses and then `fixed`."""
        launch, function, index = _library().cuLaunchKernelEx, self._function, self._device_index
        current_stream = torch._C._cuda_getCurrentRawStream
        configure = functools.partial(_CONFIG.pack, blocks, 1, 1, *self._block)
        early_start = ctypes.addressof(_EARLY_START)

        def run(first: int, second: int) -> None:
            config = configure(current_stream(index), early_start, 1)
            parameters = ctypes.byref(ctypes.c_char_p(_ADDRESSES.pack(first, second) + fixed))
            if status := launch(config, function, parameters, None):
                if status == _INVALID_CONTEXT:
                    ensure_context(index)
                    status = launch(config, function, parameters, None)
                _check(status)

        return run
