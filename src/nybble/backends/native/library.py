"""Loading a native library, and calling its functions."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from nybble.errors import BackendError

ABI_VERSION = 2

# One letter a parameter, after the context: pointer, 64-bit integer, float, dtype or
# another enum.
_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int64, "f": c_float, "d": c_int32}
_SCALES = "pipppi"
_SIGNATURES = {
    "quantize_blockwise": "pdipipipp",
    "dequantize_blockwise": f"pi{_SCALES}ppd",
    "quantize_4bit": "pdipipp",
    "dequantize_4bit": f"pi{_SCALES}ppd",
    "matmul_4bit": f"pdiiip{_SCALES}pipdp",
    "int8_quantize_rows": "pdiifppp",
    "int8_matmul": "ppiiiip",
    "int8_linear": "pdiiippfpdp",
    "optimizer_step": "ppip",
    "optimizer_measure": "ppipp",
}


def find_library(name: str) -> Path | None:
    return find_built(f"lib{name}.so")


def find_built(file_name: str) -> Path | None:
    # An editable install has two folders: the sources, and what was built.
    folders = sys.modules["nybble"].__path__
    candidates = (Path(folder, "lib", file_name) for folder in folders)
    return next((path for path in candidates if path.exists()), None)


class Library:
    """A loaded native library. `context` gives the first argument of every call."""

    signatures: ClassVar = _SIGNATURES

    def __init__(self, path: Path, context: Callable[[], int]) -> None:
        self._context = context
        try:
            self.symbols = ctypes.CDLL(str(path))
            if self.symbols.nybble_abi_version() != ABI_VERSION:
                raise BackendError(f"{path} was built from another version; reinstall nybble")
            self._functions = {name: self.symbols[f"nybble_{name}"] for name in self.signatures}
        except (OSError, AttributeError) as error:
            raise BackendError(f"cannot load {path}: {error}") from error
        self.symbols.nybble_last_error.restype = c_char_p
        for name, letters in self.signatures.items():
            self._functions[name].argtypes = [c_int64, *(_TYPES[letter] for letter in letters)]

    def call(self, name: str, *args: Any) -> None:
        if self._functions[name](self._context(), *args):
            raise BackendError(f"{name} failed: {self.last_error()}")

    def last_error(self) -> str:
        return self.symbols.nybble_last_error().decode(errors="replace")


# Gives the library that runs on a tensor's device.
LibraryFor = Callable[[Tensor], Library]
