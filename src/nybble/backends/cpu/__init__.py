"""Threaded C++ kernels, in the best build that this CPU can run."""

from typing import Any

from nybble.backends import Backend, native
from nybble.backends.cpu import decoder, groups
from nybble.backends.cpu.builds import active_isa, library
from nybble.backends.cpu.experts import grouped_linear
from nybble.backends.reference import SHARED


def load() -> Backend:
    library()  # raises if it is missing
    own: list[Any] = [grouped_linear, *decoder.BINDINGS, *groups.BINDINGS]
    kernels = SHARED | native.bind(lambda _: library(), own)
    return Backend(f"C++, {active_isa()}", ("cpu",), kernels)
