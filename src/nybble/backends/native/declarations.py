"""The functions, structs and enums of the C interface, as cffi reads them from its headers."""

import functools
import re
import sys
from pathlib import Path
from typing import Any

import cffi


def find_built(file_name: str) -> Path | None:
    # An editable install has two folders: the sources, and what was built.
    folders = sys.modules["nybble"].__path__
    candidates = (Path(folder, "lib", file_name) for folder in folders)
    return next((path for path in candidates if path.exists()), None)


@functools.cache
def _parsed() -> cffi.FFI:
    ffi = cffi.FFI()
    for name in ("nybble.h", "nybble_decoder.h", "nybble_sycl.h"):
        header = find_built(name) or Path(__file__).parents[4] / "csrc" / name  # of a checkout
        # As a typedef, a function's type can be looked up without a library that has it.
        ffi.cdef(re.sub("(?m)^#.*", "", header.read_text("utf-8")).replace("NYBBLE_API", "typedef"))
    return ffi


def functions() -> dict[str, Any]:
    """Return each function's cffi type, by its name without `nybble_`."""
    names = (name for name in _parsed().list_types()[0] if name.startswith("nybble_"))
    return {name.removeprefix("nybble_"): _parsed().typeof(f"{name} *") for name in names}


@functools.cache
def enum(name: str, prefix: str = "NYBBLE_") -> dict[str, int]:
    """Return the numbers by their names, in lower case and without `prefix`."""
    members = _parsed().typeof(name).relements
    return {key.removeprefix(prefix).lower(): number for key, number in members.items()}


def struct(name: str, **fields: Any) -> bytes:
    return _parsed().buffer(_parsed().new(f"{name} *", fields))[:]


def address(number: int) -> Any:
    """Return what a struct takes for a pointer."""
    return _parsed().cast("void *", number)
