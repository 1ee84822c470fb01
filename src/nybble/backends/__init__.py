"""Kernels. A backend is a package whose `load()` returns a `Backend` or raises `BackendError`.

A backend has a planner for each kernel. It takes an empty `Plan`, the op's arguments and the
outputs, and adds the steps that fill the outputs. The op has checked the arguments: all tensors
are contiguous and on one device, and their sizes agree.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from nybble.backends.plan import Plan, Step, in_pytorch

Planner = Callable[..., None]


@dataclasses.dataclass(frozen=True)
class Backend:
    description: str
    device_types: Collection[str] | None  # None: any device
    kernels: dict[str, Planner]

    def runs_on(self, device_type: str) -> bool:
        return self.device_types is None or device_type in self.device_types


def by_name(planners: Iterable[Planner]) -> dict[str, Planner]:
    return {planner.__name__: planner for planner in planners}


def one_step(kernel: Any) -> Planner:
    """Return the planner of a kernel that is written in PyTorch."""

    @functools.wraps(kernel)
    def planner(plan: Plan, *args: Any) -> None:
        plan.main.append(in_pytorch(f"{kernel.__name__} in PyTorch", kernel, *args))

    return planner


def on_each_batch(kernel: Any) -> Planner:
    """Return the planner of an optimizer kernel that has nothing to prepare.

    The slots of such a plan hold the op's arguments as they are.
    """

    @functools.wraps(kernel)
    def planner(plan: Plan, *_: Any) -> None:
        plan.main.append(Step(kernel.__name__, lambda args, _: kernel(*args)))

    return planner
