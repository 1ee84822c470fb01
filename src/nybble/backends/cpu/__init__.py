"""Threaded C++ kernels, in the best build that this CPU can run."""

from nybble.backends import Backend, by_name
from nybble.backends.cpu import blockwise, four_bit, int8, optimizer
from nybble.backends.cpu.builds import active_isa, library
from nybble.backends.reference import SHARED_KERNELS


def load() -> Backend:
    threads = "" if library().symbols.nybble_has_threads() else ", one thread (no OpenMP)"
    own = (*blockwise.KERNELS, *four_bit.KERNELS, *int8.KERNELS, *optimizer.KERNELS)
    kernels = by_name([*own, *SHARED_KERNELS])
    return Backend(f"C++, {active_isa()}{threads}", ("cpu",), kernels)
