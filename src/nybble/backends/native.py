"""The loader and the Python side of the C interface in `csrc/nybble.h`."""

import array
import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble.backends.batch import Batch, Coefficients
from nybble.errors import BackendError
from nybble.formats.four_bit import TABLES, encoding
from nybble.formats.optimizer_state import SLOTS, STORAGES
from nybble.formats.scales import Scales

ABI_VERSION = 2
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

# One letter a parameter, after the context: pointer, 64-bit integer, float, dtype.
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
    # An editable install has two folders: the sources, and what was built.
    folders = sys.modules["nybble"].__path__
    candidates = (Path(folder, "lib", f"lib{name}.so") for folder in folders)
    return next((path for path in candidates if path.exists()), None)


class Library:
    """A loaded native library. `context` gives the first argument of every call."""

    def __init__(self, path: Path, context: Callable[[], int]) -> None:
        self._context = context
        try:
            self.symbols = ctypes.CDLL(str(path))
            if self.symbols.nybble_abi_version() != ABI_VERSION:
                raise BackendError(f"{path} was built from another version; reinstall nybble")
            self._functions = {name: self.symbols[f"nybble_{name}"] for name in _SIGNATURES}
        except (OSError, AttributeError) as error:
            raise BackendError(f"cannot load {path}: {error}") from error
        self.symbols.nybble_last_error.restype = c_char_p
        for name, letters in _SIGNATURES.items():
            self._functions[name].argtypes = [c_int64, *(_TYPES[letter] for letter in letters)]

    def call(self, name: str, *args: Any) -> None:
        if self._functions[name](self._context(), *args):
            raise BackendError(f"{name} failed: {self.symbols.nybble_last_error().decode()}")


def pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def bias_arguments(bias: Tensor | None) -> tuple[int | None, int]:
    return (None, 0) if bias is None else (bias.data_ptr(), DTYPES[bias.dtype])


def scale_arguments(scales: Scales) -> tuple[int | None, ...]:
    absmax, blocksize, nested_absmax, nested_code, nested_offset, nested_blocksize = scales
    if nested_absmax is None:
        return absmax.data_ptr(), blocksize, None, None, None, 0
    nested = nested_absmax.data_ptr(), pointer(nested_code), pointer(nested_offset)
    return absmax.data_ptr(), blocksize, *nested, nested_blocksize


class _Table4(ctypes.Structure):
    _fields_ = (("values", c_float * 16), ("thresholds", c_float * 15), ("codes", c_int32 * 16))


@functools.cache
def table_argument(quant_type: str) -> Any:
    return ctypes.pointer(_Table4(TABLES[quant_type], *encoding(quant_type)))


class _Update(ctypes.Structure):
    _fields_ = (("choices", c_int32 * 7), ("coefficients", c_float * len(Coefficients._fields)))


def batch_arguments(batch: Batch, coefficients: Coefficients) -> tuple[Any, Any, int]:
    choices = (
        *(list(SLOTS).index(batch.rule), STORAGES.index(batch.storage)),
        *(DTYPES[batch.params[0].dtype], DTYPES[batch.grads[0].dtype]),
        *(batch.slots, batch.skip_zeros, bool(batch.streams)),
    )
    table = array.array("q", batch.table).tobytes()
    return ctypes.pointer(_Update(choices, tuple(coefficients))), table, len(batch.params)
