"""One optimizer step, with the passes before it that some settings need.

The figures of whole tensors stay on the device, so nothing here waits for it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nybble import ops
from nybble.backends import batch as rows
from nybble.backends.batch import Batch
from nybble.formats.state.settings import Settings
from nybble.formats.state.slots import HISTORY_LENGTH
from nybble.internals.pytorch import copy_each


def clip_level(history: Tensor, squares: Tensor, step: int, percentile: int) -> Tensor:
    """Enter squared norms into their rows of `history`, and return the norms to clip at."""
    if step == 1:
        history.copy_(squares[..., None].expand_as(history))
    else:
        history[..., step % HISTORY_LENGTH] = squares
    return history.sort().values[..., percentile].sqrt()


def apply_update(
    batch: Batch,
    settings: Settings,
    step: int,
    *,
    gradient_factor: float | Tensor = 1.0,
    histories: Sequence[Tensor] = (),
    update_norms: Sequence[Tensor] = (),
    new_maxima: Sequence[Sequence[Tensor]] = (),
    combine: Callable[[Tensor], None] | None = None,
) -> None:
    """Take step number `step`.

    `histories` and `update_norms` are each tensor's `gnorm_vec` and `unorm_vec`. The new scales of
    per-tensor state go to `new_maxima`, a list for each slot. `combine` turns the measures of
    shards into those of whole tensors.
    """
    coefficients = batch.rule.coefficients(settings, step)
    if not isinstance(gradient_factor, Tensor):
        scale = coefficients.gradient_scale * gradient_factor
        coefficients, gradient_factor = coefficients._replace(gradient_scale=scale), 1.0
    looks_ahead = settings.max_unorm > 0 or batch.codec.has_one_scale
    if not (looks_ahead or histories or isinstance(gradient_factor, Tensor)):
        ops.optimizer_step(batch, coefficients, None)
        return

    controls = batch.grads[0].new_ones((rows.CONTROLS, len(batch.params)), dtype=torch.float32)
    controls[rows.GRADIENT_FACTOR] *= gradient_factor

    def measure() -> Tensor:
        measures: Tensor = ops.optimizer_measure(batch, coefficients, controls)
        if combine is not None:
            combine(measures)
        return measures

    if histories:
        squares, history = measure()[rows.GRADIENT_SQUARES], torch.stack(list(histories))
        level = clip_level(history, squares, step, settings.percentile_clipping)
        controls[rows.GRADIENT_FACTOR] *= _shrinking(squares.sqrt(), level)
        _scatter(history, histories)
    if looks_ahead:
        measures = measure()
        param_norms, direction_norms = measures[rows.PARAM_SQUARES : rows.MEASURED_MAXIMA].sqrt()
        limits = settings.max_unorm * param_norms
        controls[rows.DIRECTION_FACTOR] = _shrinking(direction_norms, limits)
        controls[rows.NEW_MAXIMA :] = measures[rows.MEASURED_MAXIMA :]
        _scatter(measures[rows.DIRECTION_SQUARES, :, None], update_norms)
    ops.optimizer_step(batch, coefficients, controls)
    for maxima, targets in zip(controls[rows.NEW_MAXIMA :, :, None], new_maxima, strict=False):
        _scatter(maxima, targets)


def _shrinking(norms: Tensor, limits: Tensor) -> Tensor:
    """A limit of 0 is none: it would freeze a parameter or a gradient that starts as zeros."""
    return torch.where((norms > limits) & (limits > 0), limits / norms, 1.0)


def _scatter(matrix: Tensor, targets: Sequence[Tensor]) -> None:
    if targets:
        copy_each(list(targets), list(matrix.unbind()))
