"""One optimizer step, with the passes before it that some settings need.

The figures of whole tensors stay on the device, so nothing here waits for it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble import ops
from nybble.backends import batch as rows
from nybble.backends.batch import Batch, Coefficients
from nybble.formats.state.rules import Step
from nybble.formats.state.settings import Settings
from nybble.formats.state.slots import HISTORY_LENGTH
from nybble.internals.pytorch import copy_each

Formula = Callable[[Settings, Step], Coefficients]


class LiveStep(NamedTuple):
    """What a capturable step knows only on the device."""

    numbers: Tensor  # int64, of each parameter's step, counting from 1
    lr: Any  # a number, or a float64 scalar
    is_skipped: Tensor  # a bool scalar


def clip_level(history: Tensor, squares: Tensor, step: int | Tensor, percentile: int) -> Tensor:
    """Enter squared norms into their rows of `history`, and return the norms to clip at."""
    places = torch.arange(HISTORY_LENGTH, device=history.device)
    is_entered = (places == step % HISTORY_LENGTH) | (step == 1)
    history.copy_(torch.where(is_entered, squares[..., None], history))
    return history.sort().values[..., percentile].sqrt()


def apply_update(
    batch: Batch,
    settings: Settings,
    step: int | LiveStep,
    *,
    formula: Formula | None = None,
    gradient_factor: float | Tensor = 1.0,
    histories: Sequence[Tensor] = (),
    update_norms: Sequence[Tensor] = (),
    new_maxima: Sequence[Sequence[Tensor]] = (),
    combine: Callable[[Tensor], None] | None = None,
) -> None:
    """Take step number `step`, with the coefficients of the batch's rule or else of `formula`.

    `histories` and `update_norms` are each tensor's `gnorm_vec` and `unorm_vec`. The new scales of
    per-tensor state go to `new_maxima`, a list for each slot. `combine` turns the measures of
    shards into those of whole tensors.
    """
    formula, live = formula or batch.rule.coefficients, step if isinstance(step, LiveStep) else None
    coefficients = formula(settings, 1 if live else step)
    looks_ahead = settings.max_unorm > 0 or batch.codec.has_one_scale
    if not (live or isinstance(gradient_factor, Tensor)):
        scale = coefficients.gradient_scale * gradient_factor
        coefficients, gradient_factor = coefficients._replace(gradient_scale=scale), 1.0
        if not (looks_ahead or histories):
            ops.optimizer_step(batch, coefficients, None)
            return

    shape = rows.LIVE_CONTROLS if live else rows.CONTROLS, len(batch.params)
    controls = batch.grads[0].new_ones(shape, dtype=torch.float32)
    controls[rows.GRADIENT_FACTOR] *= gradient_factor
    if live:
        _fill_live_rows(controls, formula, settings, live)

    def measure() -> Tensor:
        measures: Tensor = ops.optimizer_measure(batch, coefficients, controls)
        if combine is not None:
            combine(measures)
        return measures

    def store(matrix: Tensor, targets: Sequence[Tensor]) -> None:
        if live and targets:
            matrix = torch.where(live.is_skipped, torch.stack(list(targets)), matrix)
        scatter(matrix, targets)

    if histories:
        squares, history = measure()[rows.GRADIENT_SQUARES], torch.stack(list(histories))
        number = step.numbers[:, None] if isinstance(step, LiveStep) else step
        level = clip_level(history, squares, number, settings.percentile_clipping)
        controls[rows.GRADIENT_FACTOR] *= _shrinking(squares.sqrt(), level)
        store(history, histories)
    new_scales = controls[rows.NEW_MAXIMA : rows.CONTROLS]
    if looks_ahead:
        measures = measure()
        param_norms, direction_norms = measures[rows.PARAM_SQUARES : rows.MEASURED_MAXIMA].sqrt()
        limits = settings.max_unorm * param_norms
        controls[rows.DIRECTION_FACTOR] = _shrinking(direction_norms, limits)
        new_scales.copy_(measures[rows.MEASURED_MAXIMA :])
        store(measures[rows.DIRECTION_SQUARES, :, None], update_norms)
    ops.optimizer_step(batch, coefficients, controls)
    for maxima, targets in zip(new_scales[..., None], new_maxima, strict=False):
        store(maxima, targets)


def _fill_live_rows(controls: Tensor, formula: Formula, settings: Settings, step: LiveStep) -> None:
    """The formula runs in float64, as it does on the host, so that both give the same step."""
    coefficients = formula(settings._replace(lr=step.lr), step.numbers.double())
    draws = step.numbers % 2**24  # which float32 holds
    for row, value in zip(
        controls[rows.SKIP :], (step.is_skipped, draws, *coefficients), strict=True
    ):
        if isinstance(value, Tensor):
            row.copy_(value)
        elif value != 1:
            row.fill_(value)


def _shrinking(norms: Tensor, limits: Tensor) -> Tensor:
    """A limit of 0 is none: it would freeze a parameter or a gradient that starts as zeros."""
    return torch.where((norms > limits) & (limits > 0), limits / norms, 1.0)


def scatter(matrix: Tensor, targets: Sequence[Tensor]) -> None:
    """Copy each row to its target."""
    if targets:
        copy_each(list(targets), list(matrix.unbind()))
