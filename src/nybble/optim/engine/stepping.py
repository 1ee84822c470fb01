"""Sorting parameters into batches that one launch serves, and running those."""

import collections
import contextlib
import hashlib
import itertools
from collections.abc import Iterable
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.batch import MAX_SLOTS, Batch
from nybble.errors import DtypeError
from nybble.formats.scales import check_sized
from nybble.formats.state.codecs import codec_of
from nybble.formats.state.rules import Rule
from nybble.formats.state.settings import Settings
from nybble.formats.state.slots import HISTORY_LENGTH, VECTOR_SIZES
from nybble.functional.update_passes import apply_update
from nybble.internals.pytorch import is_traced
from nybble.ops.batch_checks import Fingerprint, check_batch, check_memory
from nybble.ops.checks import check_dense_gradient, check_same_device
from nybble.optim.engine.sharding import Sharding, local_part, sharding_of
from nybble.optim.engine.state import Allocator, State, needed_keys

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

    def chosen(self, indices: list[int]) -> "Members":
        if len(indices) == len(self.places):
            return self
        return Members._make(list(map(column.__getitem__, indices)) for column in self)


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
    def take_step(self, rule: Rule, work: dict[Settings, Members]) -> None:
        """Update the parameters, but only once all of them have passed their checks."""
        jobs, divisions = [], {}
        for settings, members in work.items():
            places = tuple(members.places)
            division = [] if is_traced() else self._divisions.get(places, [])
            if not (found := _jobs_as_before(rule, settings, members, division)):
                batches = self._sorted(rule, settings, members)
                found = [
                    _Job(rule, settings, members.chosen(indices)).checked() for indices in batches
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

    def _sorted(self, rule: Rule, settings: Settings, members: Members) -> list[list[int]]:
        """Complete the members' state, and return the indices of those that form each batch."""
        _, params, grads, states = members
        needed = needed_keys(rule, settings)
        for param, state in zip(params, states, strict=True):
            if not needed <= state.keys():
                self._allocator.complete(state, param, rule, settings)
        if set(map(attrgetter("layout"), grads)) != {torch.strided}:
            for grad in grads:
                check_dense_gradient(grad)
        traits: list[Iterable[Any]] = [
            map(itemgetter("step"), states),
            map(codec_of, states),
            *(map(attrgetter("dtype"), tensors) for tensors in (params, grads)),
            map(Tensor.get_device, params),
        ]
        if set(map(type, params)) != {torch.nn.Parameter}:
            traits.append(map(sharding_of, params))
        return list(indices_by_key(list(zip(*traits, strict=True))).values())


def _jobs_as_before(
    rule: Rule, settings: Settings, members: Members, division: _Division
) -> list["_Job"]:
    """Return none if anything has changed. The full checks then mend that, or name it."""
    with contextlib.suppress(KeyError, ValueError):
        jobs = [_Job(rule, settings, members.chosen(indices)) for indices, _ in division]
        if all(job.matches(known) for job, (_, known) in zip(jobs, division, strict=True)):
            return jobs
    return []


class _Job:
    """A batch, and what its step needs besides."""

    def __init__(self, rule: Rule, settings: Settings, members: Members) -> None:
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
        self.batch = self._batch(rule, params, grads)
        clips = self.settings.percentile_clipping < HISTORY_LENGTH
        self.histories = self._vectors("gnorm_vec") if clips else []
        self.update_norms = self._vectors("unorm_vec") if self.settings.max_unorm > 0 else []

    def checked(self) -> "_Job":
        batch, slots = self.batch, self.batch.rule.slots
        for slot, states, scales in zip(slots, batch.states, batch.scales, strict=False):
            self._check_tensors(slot.values_key, states)
            self._check_tensors(batch.codec.scales_key(slot), scales)
        check_batch(batch, is_sorted=True)
        shapes = list(map(attrgetter("shape"), batch.params))
        for slot, states in zip(slots, batch.states, strict=False):
            for state, shape in zip(states, shapes, strict=False):
                if state.shape != shape:
                    raise ValueError(
                        f"{slot.values_key}, for the parameter of shape {tuple(shape)}, "
                        f"has shape {tuple(state.shape)}"
                    )
        return self

    @property
    def is_plain(self) -> bool:
        """Whether a fingerprint says all there is to say of the batch."""
        return self.batch.is_dense and not (self.batch.paged or self.sharding or is_traced())

    def matches(self, fingerprint: Fingerprint) -> bool:
        steps = [state["step"] for state in self.states]
        is_in_step = steps.count(steps[0]) == len(steps)
        return is_in_step and self.sharding is None and fingerprint.vouches_for(self.batch)

    def _batch(self, rule: Rule, params: list[Tensor], grads: list[Tensor]) -> Batch:
        codec, streams = codec_of(self.states[0]), self._streams()
        states: list[list[Tensor]] = [[] for _ in range(MAX_SLOTS)]
        scales: list[list[Tensor]] = [[] for _ in range(MAX_SLOTS)]
        for index, slot in itertools.compress(enumerate(rule.slots), rule.uses(self.settings)):
            states[index] = self._column(slot.values_key, slot.row)
            if codec.is_quantized:
                scales[index] = self._column(codec.scales_key(slot), slot.row)
        return Batch(rule, codec, params, grads, states, scales, self.settings.skip_zeros, streams)

    def _column(self, key: str, row: int | None = None) -> list[Any]:
        found: list[Any] = list(map(dict.get, self.states, itertools.repeat(key)))
        if row is None:
            return found
        self._check_tensors(key, found, stacked=True)
        return [tensor[row] for tensor in found]

    def _check_tensors(self, key: str, column: list[Any], *, stacked: bool = False) -> None:
        if not stacked and set(map(type, column)) <= {Tensor}:
            return
        for param, tensor in zip(self.params, column, strict=True):
            if not isinstance(tensor, Tensor) or (stacked and tensor.shape[:1] != (2,)):
                raise ValueError(
                    f"{key}, for the parameter of shape {tuple(param.shape)}, must be a tensor"
                    + (" that stacks two averages" if stacked else "")
                )

    def _vectors(self, key: str) -> list[Tensor]:
        self._check_tensors(key, vectors := self._column(key))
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
            new_maxima=self.batch.scales if self.batch.codec.has_one_scale else (),
            combine=None if self.sharding is None else self.sharding.combine,
        )
        if self.sharding is not None:
            torch.autograd.graph.increment_version(self.params)
        for state in self.states:
            state["step"] = self.step
