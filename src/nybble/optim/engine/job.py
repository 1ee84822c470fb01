"""Parameters that take the same step, as a checked batch."""

import hashlib
import itertools
from operator import attrgetter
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
from nybble.functional.update_passes import LiveStep, apply_update, scatter
from nybble.internals.pytorch import is_traced
from nybble.ops.batch_checks import Fingerprint, check_batch
from nybble.ops.checks import check_same_device
from nybble.optim.engine.orthogonal import apply_muon
from nybble.optim.engine.sharding import Sharding, local_part, sharding_of
from nybble.optim.engine.state import State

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


class Recipe(NamedTuple):
    """How some parameters are updated."""

    rule: Rule
    settings: Settings
    lr: Tensor | None = None  # of a capturable step, in place of that in `settings`


class Scaling(NamedTuple):
    """What a gradient scaler gives a capturable step. Either may be missing."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None


class Job:
    """A batch, and what its step needs besides."""

    def __init__(self, recipe: Recipe, members: Members, scaling: Scaling | None) -> None:
        (rule, self.settings, self.lr), self.scaling = recipe, scaling
        self.places, self.params, grads, self.states = members
        # A capturable step has its number on the device, where that varies the draws.
        self.step = int(self.states[0]["step"]) + 1 if scaling is None else 1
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

    def checked(self) -> "Job":
        batch, slots = self.batch, self.batch.rule.slots
        for slot, states, scales in zip(slots, batch.states, batch.scales, strict=False):
            self._check_tensors(slot.values_key, states)
            self._check_tensors(batch.codec.scales_key(slot), scales)
        check_batch(batch, is_sorted=True)
        shapes = list(map(attrgetter("shape"), batch.params))
        if batch.codec.is_packed:
            shapes = list(map(batch.codec.stored_shape, shapes))
        for slot, states in zip(slots, batch.states, strict=False):
            for state, shape, param in zip(states, shapes, batch.params, strict=False):
                if state.shape != shape:
                    raise ValueError(
                        f"{slot.values_key}, for the parameter of shape {tuple(param.shape)}, "
                        f"has shape {tuple(state.shape)}"
                    )
        return self

    @property
    def is_plain(self) -> bool:
        """Whether a fingerprint says all there is to say of the batch."""
        return self.batch.is_dense and not (self.batch.paged or self.sharding or is_traced())

    def matches(self, fingerprint: Fingerprint) -> bool:
        self.batch.kept = fingerprint.kept if self.scaling is None else None
        steps = [state["step"] for state in self.states] if self.scaling is None else [0]
        is_in_step = steps.count(steps[0]) == len(steps)
        return is_in_step and self.sharding is None and fingerprint.vouches_for(self.batch)

    def _batch(self, rule: Rule, params: list[Tensor], grads: list[Tensor]) -> Batch:
        codec, rounds_params = codec_of(self.states[0]), self._rounds_params()
        states: list[list[Tensor]] = [[] for _ in range(MAX_SLOTS)]
        scales: list[list[Tensor]] = [[] for _ in range(MAX_SLOTS)]
        for index, slot in itertools.compress(enumerate(rule.slots), rule.uses(self.settings)):
            states[index] = self._column(slot.values_key, slot.row)
            if codec.is_quantized:
                scales[index] = self._column(codec.scales_key(slot), slot.row)
        streams = self._streams() if rounds_params or codec.is_packed else []
        options = self.settings.skip_zeros, streams, rounds_params
        return Batch(rule, codec, params, grads, states, scales, *options)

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

    def _rounds_params(self) -> bool:
        dtype = self.params[0].dtype
        if self.settings.stochastic_rounding and dtype == torch.float16:
            raise DtypeError("stochastic_rounding is for bfloat16 parameters, but one is float16")
        return bool(self.settings.stochastic_rounding) and dtype == torch.bfloat16

    def _streams(self) -> list[int]:
        """The draws follow from the seed, the step and the parameter's place; from no generator."""
        digest = hashlib.blake2s(f"{self.settings.seed} {self.step}".encode(), digest_size=4)
        start = int.from_bytes(digest.digest(), "little")
        return [(start + place * _GOLDEN_RATIO) % 2**32 for place in self.places]

    def run(self) -> None:
        step, factor = (self.step, 1.0) if self.scaling is None else self._live(self.scaling)
        if self.batch.rule.orthogonalizes:
            apply_muon(self.batch, self.settings, step, factor, self.histories, self.params)
        else:
            apply_update(
                *(self.batch, self.settings, step),
                gradient_factor=factor,
                histories=self.histories,
                update_norms=self.update_norms,
                new_maxima=self.batch.scales if self.batch.codec.has_one_scale else (),
                combine=None if self.sharding is None else self.sharding.combine,
            )
        if self.sharding is not None:
            torch.autograd.graph.increment_version(self.params)
        if isinstance(step, LiveStep):
            scatter(step.numbers - step.is_skipped.long(), self._column("step"))
        else:
            for state in self.states:
                state["step"] = step

    def _live(self, scaling: Scaling) -> tuple[LiveStep, float | Tensor]:
        """Return the step, and the factor of the gradients."""
        numbers = torch.stack(self._column("step")) + 1
        lr, scale, flag = (
            None if item is None else item.reshape(()).to(numbers.device, torch.float64)
            for item in (self.lr, *scaling)
        )
        is_skipped = numbers.new_zeros((), dtype=torch.bool) if flag is None else flag != 0
        step = LiveStep(numbers, self.settings.lr if lr is None else lr, is_skipped)
        return step, 1.0 if scale is None else scale.reciprocal().float()
