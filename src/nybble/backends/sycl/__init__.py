"""SYCL kernels for Intel GPUs, NVIDIA GPUs and CPUs."""

from nybble.backends import Backend, native
from nybble.backends.reference import HELPERS
from nybble.backends.sycl.bindings import OWN
from nybble.backends.sycl.builds import library_for, survey


def load() -> Backend:
    found = survey()
    kernels = native.bind(library_for, OWN) | HELPERS
    return Backend("; ".join(found.values()), tuple(found), kernels)
