"""The one cache on the hot path: for each kind of call that has been checked, its plan."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nybble.backends.plan import ALIGNMENT, Plan
from nybble.internals.pytorch import Guards, current_device
from nybble.ops.checks import LOW_ADDRESS, has_memory

_MAX_PLANS = 4096  # each batch size has its own
_address_of = Tensor.data_ptr


class Known(NamedTuple):
    """A plan, and what its tensors must be like beyond what the key says."""

    matches: Guards
    misalignments: tuple[int, ...] | None
    device_index: int  # -1 for the CPU
    run: Callable[[list[Any], list[int]], Any]


_plans: dict[Hashable, tuple[Known, ...]] = {}


def _misalignments(tensors: Sequence[Tensor], addresses: Sequence[int]) -> tuple[int, ...] | None:
    """Return () if all are aligned, and None if one has lost its memory."""
    if not all(has_memory(tensor) or not tensor.numel() for tensor in tensors):
        return None
    found = tuple(address % ALIGNMENT for address in addresses)
    return found if any(found) else ()


def run_known(key: Hashable, tensors: list[Any]) -> Any:
    """Run the plan for a call like this one, and return its result; None if there is no plan."""
    for matches, misalignments, device_index, run in _plans.get(key, ()):
        if matches(*tensors) and (device_index < 0 or device_index == current_device()):
            addresses = [*map(_address_of, tensors)]
            is_usual = min(addresses) > LOW_ADDRESS and math.gcd(ALIGNMENT, *addresses) == ALIGNMENT
            if misalignments == (() if is_usual else _misalignments(tensors, addresses)):
                return run(tensors, addresses)
    return None


def remember_and_run(key: Hashable, matches: Guards, plan: Plan, tensors: list[Any]) -> Any:
    if len(_plans) >= _MAX_PLANS:
        forget_plans()
    addresses = [*map(_address_of, tensors)]
    known = Known(matches, _misalignments(tensors, addresses), tensors[0].get_device(), plan.run)
    _plans[key] = (*_plans.get(key, ()), known)
    return plan.run(tensors, addresses)


def plan_for(key: Hashable, make: Callable[[], Plan]) -> Callable[[list[Any], list[int]], Any]:
    """Return the `run` of a plan that depends on nothing but `key`."""
    if (known := _plans.get(key)) is None:
        known = _plans[key] = (Known(lambda *_: True, (), -1, make().run),)
    return known[0].run


def forget_plans() -> None:
    _plans.clear()
