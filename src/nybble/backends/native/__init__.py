"""The Python side of `csrc/nybble.h`, which the cpu and sycl backends share.

A binding has a kernel's arguments, after a first one that finds the library for a tensor.
"""

import functools
from collections.abc import Iterable

from nybble.backends import Kernel, by_name
from nybble.backends.native import blockwise, four_bit, int8, optimizer
from nybble.backends.native.library import LibraryFor

BINDINGS = (*blockwise.BINDINGS, *four_bit.BINDINGS, *int8.BINDINGS, *optimizer.BINDINGS)


def bind(bindings: Iterable[Kernel], library_for: LibraryFor) -> dict[str, Kernel]:
    """Return the kernels by name. A later binding replaces an earlier one of its name."""
    return {
        name: functools.partial(binding, library_for) for name, binding in by_name(bindings).items()
    }
