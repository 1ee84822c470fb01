"""Compiling CUDA C++ with the NVRTC library that PyTorch's CUDA builds bring."""

import ctypes
import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from triton.runtime.cache import get_cache_manager

from nybble.errors import BackendError

_CACHED_NAME = "kernel.cubin"
_RTLD_DI_ORIGIN = 6


def _folder_of(library: ctypes.CDLL) -> Path:
    folder = ctypes.create_string_buffer(4096)
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_ORIGIN, folder)
    return Path(os.fsdecode(folder.value) or "/")


@functools.cache
def _library() -> ctypes.CDLL:
    name = f"libnvrtc.so.{(torch.version.cuda or '13').split('.')[0]}"
    try:
        library = ctypes.CDLL(name)
        # NVRTC opens its other half by name, and in a wheel that is on no search path.
        for builtins in _folder_of(library).glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
    except OSError as error:
        raise BackendError(f"NVRTC cannot be loaded ({error})") from error
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw


def compile_source(source: str, options: Sequence[str]) -> bytes:
    """Return the machine code for `source`. The options must name a real architecture."""
    library, program = _library(), ctypes.c_void_p()
    status = library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    try:
        words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if status := status or library.nvrtcCompileProgram(program, len(options), words):
            cause = library.nvrtcGetErrorString(status) + b" " + _output(program, "ProgramLog")
            raise BackendError(cause.rstrip(b"\0").decode(errors="replace"))
        return _output(program, "CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def compile_cached(source: str, options: Sequence[str]) -> bytes:
    """`compile_source`, through Triton's cache on disk."""
    key = hashlib.sha256(repr((source, options, torch.version.cuda)).encode()).hexdigest()
    cache = get_cache_manager(key)
    path = cache.get_file(_CACHED_NAME) or cache.put(compile_source(source, options), _CACHED_NAME)
    return Path(path).read_bytes()
