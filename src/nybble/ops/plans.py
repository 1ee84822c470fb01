"""The one cache on the hot path: for each kind of call that has been checked, its plan."""

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.plan import ALIGNMENT, Plan, Run
from nybble.internals.pytorch import Guards, as_plain_tensors, current_device
from nybble.ops.checks import LOW_ADDRESS, has_memory

_MAX_PLANS = 4096  # each batch size has its own
_address_of, _offset_of = Tensor.data_ptr, Tensor.storage_offset


class Known(NamedTuple):
    """A plan, and what its tensors must be like beyond what the key says."""

    matches: Guards
    misalignments: tuple[int, ...] | None
    device_index: int  # that must be the current one; -1 if no other can be
    run: Run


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
            with as_plain_tensors():  # else a `Params4bit` runs Python code for each question
                addresses = [*map(_address_of, tensors)]
                lowest = min(addresses)
                has_memories = lowest > LOW_ADDRESS or (
                    lowest and not any(map(_offset_of, tensors))
                )
            is_usual = has_memories and gcd(ALIGNMENT, *addresses) == ALIGNMENT
            if misalignments == (() if is_usual else _misalignments(tensors, addresses)):
                return run(tensors, addresses)
    return None


def remember_and_run(key: Hashable, matches: Guards, plan: Plan, tensors: list[Any]) -> Any:
    if len(_plans) >= _MAX_PLANS:
        forget_plans()
    addresses = [*map(_address_of, tensors)]
    has_choice = plan.device.type != "cpu" and torch.accelerator.device_count() > 1
    run, device_index = plan.runner(), plan.device.index if has_choice else -1
    known = Known(matches, _misalignments(tensors, addresses), device_index, run)
    _plans[key] = (*_plans.get(key, ()), known)
    return run(tensors, addresses)


def plan_for(key: Hashable, make: Callable[[], Plan]) -> Run:
    """Return the runner of a plan that depends on nothing but `key`."""
    if (known := _plans.get(key)) is None:
        known = _plans[key] = (Known(lambda *_: True, (), -1, make().runner()),)
    return known[0].run


def forget_plans() -> None:
    _plans.clear()
