"""Sorting parameters into batches that one launch serves, and running those."""

import collections
import contextlib
from collections.abc import Iterable
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from nybble.formats.state.codecs import codec_of
from nybble.internals.pytorch import is_traced
from nybble.ops.batch_checks import Fingerprint, check_memory
from nybble.ops.checks import check_dense_gradient
from nybble.optim.engine.job import Job, Members, Recipe, Scaling
from nybble.optim.engine.placement import is_capturing
from nybble.optim.engine.sharding import sharding_of
from nybble.optim.engine.state import Allocator, needed_keys


def indices_by_key(keys: list[Any]) -> dict[Any, list[int]]:
    if keys and keys.count(keys[0]) == len(keys):
        return {keys[0]: list(range(len(keys)))}
    found = collections.defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return found


# The indices of each batch's members, and what its checks have seen.
_Division = list[tuple[list[int], Fingerprint]]


class Stepper:
    """Takes steps, and forms the last one's batches again as long as their fingerprints match."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._divisions: dict[tuple[int, ...], _Division] = {}

    @torch.no_grad()
    def take_step(self, work: dict[Recipe, Members], scaling: Scaling | None) -> None:
        """Update the parameters, but only once all of them have passed their checks.

        With `scaling` the step is capturable: it reads nothing from the device, and counts there.
        """
        jobs, divisions = [], {}
        for recipe, members in work.items():
            if scaling is not None:
                _count_on_device(members)
            places = tuple(members.places)
            division = [] if is_traced() else self._divisions.get(places, [])
            if not (found := _jobs_as_before(recipe, members, division, scaling)):
                batches = self._sorted(recipe, members, scaling)
                found = [
                    Job(recipe, members.chosen(indices), scaling).checked() for indices in batches
                ]
                # Fingerprints take time, which is lost if other parameters step each time.
                is_steady = places in self._divisions and all(job.is_plain for job in found)
                prints = (Fingerprint(job.batch) for job in found)
                division = list(zip(batches, prints, strict=True)) if is_steady else []
            jobs += found
            divisions[places] = division
        self._divisions = divisions
        for job in () if is_traced() else jobs:
            check_memory(job.batch)
        for job in jobs:
            job.run()

    def _sorted(self, recipe: Recipe, members: Members, scaling: Scaling | None) -> list[list[int]]:
        """Complete the members' state, and return the indices of those that form each batch."""
        (rule, settings, _), (_, params, grads, states) = recipe, members
        needed = needed_keys(rule, settings)
        for param, state in zip(params, states, strict=True):
            if not needed <= state.keys():
                _refuse_under_capture()
                self._allocator.complete(state, param, rule, settings)
        if set(map(attrgetter("layout"), grads)) != {torch.strided}:
            for grad in grads:
                check_dense_gradient(grad)
        traits: list[Iterable[Any]] = [
            map(codec_of, states),
            *(map(attrgetter("dtype"), tensors) for tensors in (params, grads)),
            map(Tensor.get_device, params),
        ]
        if scaling is None:
            traits.append(map(itemgetter("step"), states))
        if set(map(type, params)) != {torch.nn.Parameter}:
            traits.append(map(sharding_of, params))
        return list(indices_by_key(list(zip(*traits, strict=True))).values())


def _refuse_under_capture() -> None:
    if is_capturing():
        raise RuntimeError(
            "each replay of the graph would reset the optimizer's state: take one step before "
            "the capture, and another after loading a checkpoint"
        )


def _count_on_device(members: Members) -> None:
    for param, state in zip(members.params, members.states, strict=True):
        step = state.get("step", 0)
        if type(step) is not Tensor or step.device != param.device or step.dtype != torch.int64:
            _refuse_under_capture()
            state["step"] = torch.full((), int(step), dtype=torch.int64, device=param.device)


def _jobs_as_before(
    recipe: Recipe, members: Members, division: _Division, scaling: Scaling | None
) -> list[Job]:
    """Return none if anything has changed. The full checks then mend that, or name it."""
    with contextlib.suppress(KeyError, ValueError):
        jobs = [Job(recipe, members.chosen(indices), scaling) for indices, _ in division]
        if all(job.matches(known) for job, (_, known) in zip(jobs, division, strict=True)):
            return jobs
    return []
