"""SYCL kernels for Intel GPUs, NVIDIA GPUs and CPUs."""

from nybble.backends import Backend, native
from nybble.backends.reference import HELPERS
from nybble.backends.sycl import bindings, groups
from nybble.backends.sycl.builds import library_for, survey
from nybble.backends.sycl.runtime import load_runtime


def load() -> Backend:
    found = survey()
    kernels = HELPERS | native.bind(library_for, [*bindings.OWN, *groups.BINDINGS])
    return Backend("; ".join([*found.values(), load_runtime()]), tuple(found), kernels)
