"""Muon's step: blend gradient and momentum, make the blend orthogonal, and apply it."""

import dataclasses
import functools

import torch
from torch import Tensor

from nybble.backends.batch import Batch
from nybble.formats.state.codecs import FLOAT
from nybble.formats.state.rules import Muon
from nybble.formats.state.settings import Settings
from nybble.functional.update_passes import LiveStep, apply_update
from nybble.optim.engine.sharding import sharding_of, whole_of


def orthogonalized(matrix: Tensor, settings: Settings) -> Tensor:
    """Push the singular values of a bfloat16 matrix towards 1, by Newton-Schulz iterations."""
    linear, cubic, quintic = settings.ns_coefficients
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    with torch.autocast(matrix.device.type, enabled=False):
        wide = wide / wide.norm().clamp(min=settings.eps)
        for _ in range(settings.ns_steps):
            gram = wide @ wide.T
            polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
            wide = torch.addmm(wide, polynomial, wide, beta=linear)
    return (wide.T if is_tall else wide).contiguous()


def apply_muon(
    batch: Batch,
    settings: Settings,
    step: int | LiveStep,
    gradient_factor: float | Tensor,
    histories: list[Tensor],
    params: list[Tensor],
) -> None:
    """Update one matrix at a time, to bound the memory. `batch` has the shards of `params`."""
    for index, param in enumerate(params):
        one, sharding = slice(index, index + 1), sharding_of(param)
        single = batch.with_columns([column[one] for column in batch.columns], batch.streams[one])
        own_step = step._replace(numbers=step.numbers[one]) if isinstance(step, LiveStep) else step
        blend = single.params[0].new_zeros(single.params[0].shape, dtype=torch.bfloat16)
        apply_update(
            *(dataclasses.replace(single, params=[blend], rounds_params=False), settings, own_step),
            gradient_factor=gradient_factor,
            histories=histories[one],
            new_maxima=single.scales if single.codec.has_one_scale else (),
            combine=None if sharding is None else sharding.combine,
        )
        if sharding is None:
            direction = orthogonalized(blend, settings)
        else:  # each rank makes the whole matrix orthogonal, and keeps its part
            whole = whole_of(sharding.wrap(blend, param.shape, False))
            direction = sharding.part_of(orthogonalized(whole, settings), False)
        stateless: list[list[Tensor]] = [[] for _ in single.states]
        descent = dataclasses.replace(
            single, codec=FLOAT, grads=[direction], states=stateless, scales=stateless
        )
        formula = functools.partial(Muon.descent, param.shape)
        apply_update(descent, settings, own_step, formula=formula)
