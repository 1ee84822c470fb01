"""SYCL kernels for Intel GPUs, NVIDIA GPUs and CPUs."""

from nybble.backends import Backend, Kernel, native
from nybble.backends.sycl import blockwise, four_bit, int8, layout, sparse, statistics
from nybble.backends.sycl.builds import library_for, survey


def load() -> Backend:
    found = survey()
    bindings: list[Kernel] = [*native.BINDINGS]
    for family in (blockwise, four_bit, int8, layout, sparse, statistics):
        bindings += family.BINDINGS
    return Backend("; ".join(found.values()), tuple(found), native.bind(bindings, library_for))
