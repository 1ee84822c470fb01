"""Choosing among the builds for each instruction set."""

import functools
import os
import platform

import torch

from nybble.backends.native.library import Library, find_library
from nybble.errors import BackendError, BackendMissing

ARM_ISAS = ("portable", "neon")
X86_ISAS = ("portable", "avx2", "avx512bw", "avx512", "avx512bf16", "amx")
BFLOAT16_ISAS = ("avx512bf16", "amx")
ISAS = ARM_ISAS if platform.machine() in ("aarch64", "arm64") else X86_ISAS


@functools.cache
def _load(isa: str) -> Library:
    path = find_library(f"nybble_cpu_{isa}")
    if path is None:
        raise BackendMissing(
            "its native library was not built; install a C++ compiler (GCC or Clang) "
            "and reinstall nybble"
        )
    return Library(path, torch.get_num_threads)


def supported_isas() -> tuple[str, ...]:
    """Return the builds that suit this CPU, the fastest last."""
    best_isa = _load("portable").symbols.nybble_best_isa().decode()
    return ISAS[: ISAS.index(best_isa) + 1]


def active_isa() -> str:
    cap = os.environ.get("NYBBLE_CPU_ISA", "").lower() or ISAS[-1]
    if cap not in ISAS:
        raise BackendError(f"NYBBLE_CPU_ISA must be one of {', '.join(ISAS)}, got {cap!r}")
    return [isa for isa in supported_isas() if ISAS.index(isa) <= ISAS.index(cap)][-1]


@functools.cache
def library() -> Library:
    return _load(active_isa())
