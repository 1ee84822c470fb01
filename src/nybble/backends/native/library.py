"""Loading a native library, and calling its functions."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from nybble.backends.native.declarations import find_built, functions
from nybble.errors import BackendError

ABI_VERSION = 9


def file_name(name: str) -> str:
    """CMake gives a module the suffix .so on macOS too."""
    return f"lib{name}.dll" if sys.platform == "win32" else f"lib{name}.so"


def find_library(name: str) -> Path | None:
    return find_built(file_name(name))


def _ctype(declared: Any) -> Any:
    """Calls go through ctypes, because it takes an address, None or bytes for any pointer."""
    if declared.kind in ("pointer", "function"):
        return ctypes.c_char_p if declared.cname == "char *" else ctypes.c_void_p
    known = {"void": None, "int": ctypes.c_int, "int64_t": ctypes.c_int64, "float": ctypes.c_float}
    return ctypes.c_int if declared.kind == "enum" else known[declared.cname]


class Library:
    """A loaded native library. `context` gives the first argument of every call."""

    def __init__(self, path: Path, context: Callable[[], int]) -> None:
        self._context = context
        try:
            self.symbols = ctypes.CDLL(str(path))
            if self.symbols.nybble_abi_version() != ABI_VERSION:
                raise BackendError(f"{path} was built from another version; reinstall nybble")
        except (OSError, AttributeError) as error:
            raise BackendError(f"cannot load {path}: {error}") from error
        self._functions: dict[str, Any] = {}
        for name, declared in functions().items():
            if function := getattr(self.symbols, f"nybble_{name}", None):
                function.argtypes = list(map(_ctype, declared.args))
                function.restype = _ctype(declared.result)
                self._functions[name] = function

    def call(self, name: str, *args: Any) -> None:
        if self._functions[name](self._context(), *args):
            raise BackendError(f"{name} failed: {self.last_error()}")

    def call_in(self, context: int, name: str, *args: Any) -> None:
        if self._functions[name](context, *args):
            raise BackendError(f"{name} failed: {self.last_error()}")

    def last_error(self) -> str:
        return self.symbols.nybble_last_error().decode(errors="replace")


# Gives the library that runs on a tensor's device.
LibraryFor = Callable[[Tensor], Library]
