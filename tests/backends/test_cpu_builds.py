"""Choosing the build of the CPU kernels."""

import platform
import re
from pathlib import Path

import pytest

from nybble.backends.cpu import builds
from nybble.errors import BackendError

from support.processes import run_python

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
NEEDS = {
    "portable": set(),
    "avx2": AVX2,
    "avx512bw": AVX512,
    "avx512": AVX512 | {"avx512_vnni"},
    "avx512bf16": AVX512 | {"avx512_vnni", "avx512_bf16", "AuthenticAMD"},
    "amx": AVX512 | {"avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16"},
}


@pytest.mark.needs((platform.system(), platform.machine()) == ("Linux", "x86_64"))
def test_every_build_that_suits_this_cpu_is_offered():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if NEEDS["amx"] <= flags:  # every lesser build runs there, AMD's too
        flags |= NEEDS["avx512bf16"]
    assert builds.supported_isas() == tuple(isa for isa in NEEDS if NEEDS[isa] <= flags)


@pytest.mark.parametrize(
    ("best", "cap", "chosen"),
    [
        ("avx512bf16", "", "avx512bf16"),
        ("amx", "", "amx"),
        ("avx512", "amx", "avx512"),
        ("avx512", "AVX2", "avx2"),
        ("avx512", "avx512bw", "avx512bw"),
        ("avx512bw", "avx512", "avx512bw"),
        ("avx2", "avx512bw", "avx2"),
    ],
)
def test_the_cap_lowers_the_choice_and_never_raises_it(monkeypatch, best, cap, chosen):
    isas = builds.X86_ISAS
    monkeypatch.setattr(builds, "ISAS", isas)
    monkeypatch.setattr(builds, "supported_isas", lambda: isas[: isas.index(best) + 1])
    monkeypatch.setenv("NYBBLE_CPU_ISA", cap)
    assert builds.active_isa() == chosen


def test_an_unknown_cap_is_named(monkeypatch):
    monkeypatch.setenv("NYBBLE_CPU_ISA", "sse2")
    with pytest.raises(BackendError, match=r"NYBBLE_CPU_ISA must be one of portable, .*'sse2'"):
        builds.active_isa()


@pytest.mark.needs(platform.system() == "Linux")
def test_the_kernels_bring_no_second_openmp_runtime():
    """In a process of its own, since other libraries of the tests bring theirs."""
    path = builds.find_library(f"nybble_cpu_{builds.active_isa()}")
    program = (
        "import ctypes, sys, torch; ctypes.CDLL(sys.argv[1]); print(open('/proc/self/maps').read())"
    )
    runtimes = re.findall(r"/\S*/lib[gi]?omp\S*", run_python("-c", program, path).stdout)
    assert len(set(runtimes)) == 1, runtimes
