"""Threaded C++ kernels, in the best build that this CPU can run."""

from nybble.backends import Backend, by_name, native
from nybble.backends.cpu.builds import active_isa, library
from nybble.backends.reference import SHARED_KERNELS


def load() -> Backend:
    threads = "" if library().symbols.nybble_has_threads() else ", one thread (no OpenMP)"
    kernels = native.bind(native.BINDINGS, lambda _: library()) | by_name(SHARED_KERNELS)
    return Backend(f"C++, {active_isa()}{threads}", ("cpu",), kernels)
