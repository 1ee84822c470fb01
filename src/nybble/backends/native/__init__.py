"""The Python side of `csrc/nybble.h`, which the cpu and sycl backends share.

A binding is a planner whose first argument is a `Calls` in place of the plan.
"""

import functools
from collections.abc import Iterable
from typing import Any

from nybble.backends import Planner, by_name, on_each_batch
from nybble.backends.native import bindings, optimizer
from nybble.backends.native.bindings import Calls
from nybble.backends.native.library import LibraryFor
from nybble.backends.plan import Plan


def bind(library_for: LibraryFor, more: Iterable[Planner] = ()) -> dict[str, Planner]:
    """Return the planners by name. One of `more` replaces a shared binding of its name."""

    def planner(binding: Planner, plan: Plan, *args: Any) -> None:
        binding(Calls(plan, library_for), *args)

    found = by_name([*bindings.SHARED, *more])
    kernels: dict[str, Planner] = {name: functools.partial(planner, found[name]) for name in found}
    for kernel in optimizer.BINDINGS:
        bound = functools.wraps(kernel)(functools.partial(kernel, library_for))
        kernels[kernel.__name__] = on_each_batch(bound)
    return kernels
