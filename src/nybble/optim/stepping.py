"""Sorting parameters into batches that one launch serves, and running those."""

import collections
import hashlib
import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.batch import MAX_SLOTS, Batch
from nybble.errors import DtypeError
from nybble.formats.optimizer_state import (
    HISTORY_LENGTH,
    PER_TENSOR,
    SLOTS,
    VECTOR_SIZES,
    storage_of,
)
from nybble.formats.scales import check_sized
from nybble.functional.update_passes import apply_update
from nybble.functional.update_settings import RULES, Settings
from nybble.ops.batch_checks import check_batch, check_memory
from nybble.ops.checks import check_dense_gradient, check_same_device
from nybble.ops.op import is_traced
from nybble.optim.sharding import Sharding, local_part, sharding_of
from nybble.optim.state import State

# Steps of this size keep neighbouring parameters' random draws far apart.
_GOLDEN_RATIO = 0x9E3779B9
_GROUP_STRIDE = 1_000_003


class Members(NamedTuple):
    """Parameters to update, as lists: a step's host time goes by its calls for each tensor."""

    places: list[int]
    params: list[Tensor]
    grads: list[Any]
    states: list[State]

    @staticmethod
    def place_of(gindex: int, pindex: int) -> int:
        return gindex * _GROUP_STRIDE + pindex

    def extend(self, others: "Members") -> None:
        self.places.extend(others.places)
        self.params.extend(others.params)
        self.grads.extend(others.grads)
        self.states.extend(others.states)

    def split(self, keys: list[Any]) -> dict[Any, "Members"]:
        """Gather the members that have the same key."""
        if keys and keys.count(keys[0]) == len(keys):
            return {keys[0]: self}
        chosen = collections.defaultdict(list)
        for index, key in enumerate(keys):
            chosen[key].append(index)
        return {
            key: Members._make(list(map(column.__getitem__, indices)) for column in self)
            for key, indices in chosen.items()
        }


@torch.no_grad()
def take_step(work: dict[Settings, Members]) -> None:
    """Update the parameters, but only once all of them have passed their checks."""
    jobs = [
        _Job(settings, alike) for settings, members in work.items() for alike in _batches(members)
    ]
    for job in jobs:
        job.run()


def _batches(members: Members) -> Iterable[Members]:
    _, params, grads, states = members
    if set(map(attrgetter("layout"), grads)) != {torch.strided}:
        for grad in grads:
            check_dense_gradient(grad)
    traits: list[Iterable[Any]] = [
        [(state["step"], "absmax1" in state, "max1" in state) for state in states],
        *(map(attrgetter("dtype"), tensors) for tensors in (params, grads)),
        map(Tensor.get_device, params),
    ]
    if set(map(type, params)) != {torch.nn.Parameter}:
        traits.append(map(sharding_of, params))
    return members.split(list(zip(*traits, strict=True))).values()


class _Job:
    """A checked batch, and what its step needs besides."""

    def __init__(self, settings: Settings, members: Members) -> None:
        self.settings = settings
        self.places, self.params, grads, self.states = members
        self.step = int(self.states[0]["step"]) + 1
        if self.step < 1:
            raise ValueError(f"a state's step must not be negative, got {self.step - 1}")
        self.sharding: Sharding | None = sharding_of(self.params[0])
        params = self.params
        if self.sharding is not None:
            params = list(map(local_part, params))
            grads = list(map(self.sharding.local_gradient, grads))
        self.batch = self._batch(params, grads)
        check_batch(self.batch)
        if not is_traced():
            check_memory(self.batch)
        clips = self.settings.percentile_clipping < HISTORY_LENGTH
        self.histories = self._vectors("gnorm_vec") if clips else []
        self.update_norms = self._vectors("unorm_vec") if self.settings.max_unorm > 0 else []

    def _batch(self, params: list[Tensor], grads: list[Tensor]) -> Batch:
        rule, storage = RULES[self.settings.name], storage_of(self.states[0])
        states: list[list[Tensor]] = [[] for _ in range(MAX_SLOTS)]
        scales: list[list[Tensor]] = [[] for _ in range(MAX_SLOTS)]
        batch = Batch(
            rule, storage, params, grads, states, scales, self.settings.skip_zeros, self._streams()
        )
        for index in self.settings.slots:
            slot = SLOTS[rule][index]
            states[index] = self._column(slot.values_key, slot.row)
            if batch.is_quantized:
                scales[index] = self._column(slot.scales_key(storage), slot.row)
        return batch

    def _column(self, key: str, row: int | None = None) -> list[Tensor]:
        tensors: list[Any] = list(map(dict.get, self.states, itertools.repeat(key)))
        if row is None and set(map(type, tensors)) == {Tensor}:
            return tensors
        for param, tensor in zip(self.params, tensors, strict=True):
            if not isinstance(tensor, Tensor) or (row is not None and tensor.shape[:1] != (2,)):
                raise ValueError(
                    f"{key}, for the parameter of shape {tuple(param.shape)}, must be a tensor"
                    + ("" if row is None else " that stacks two averages")
                )
        return tensors if row is None else [tensor[row] for tensor in tensors]

    def _vectors(self, key: str) -> list[Tensor]:
        vectors = self._column(key)
        for vector in vectors:
            check_sized(key, vector, torch.float32, VECTOR_SIZES[key], "as bitsandbytes stores it")
            check_same_device(**{key: vector, "its parameter": self.params[0]})
        return [vector if vector.dim() == 1 else vector.view(-1) for vector in vectors]

    def _streams(self) -> list[int]:
        """The draws follow from the seed, the step and the parameter's place; from no generator."""
        dtype = self.params[0].dtype
        if self.settings.stochastic_rounding and dtype == torch.float16:
            raise DtypeError("stochastic_rounding is for bfloat16 parameters, but one is float16")
        if not self.settings.stochastic_rounding or dtype != torch.bfloat16:
            return []
        digest = hashlib.blake2s(f"{self.settings.seed} {self.step}".encode(), digest_size=4)
        start = int.from_bytes(digest.digest(), "little")
        return [(start + place * _GOLDEN_RATIO) % 2**32 for place in self.places]

    def run(self) -> None:
        apply_update(
            *(self.batch, self.settings, self.step),
            histories=self.histories,
            update_norms=self.update_norms,
            new_maxima=self.batch.scales if self.batch.storage == PER_TENSOR else (),
            combine=None if self.sharding is None else self.sharding.combine,
        )
        if self.sharding is not None:
            torch.autograd.graph.increment_version(self.params)
        for state in self.states:
            state["step"] = self.step
