"""How much each weight's error costs the model's output.

For tokens drawn from the model itself, the gradient G of their log-likelihood gives the divergence
that an error E causes: half the mean of (G . E)^2. Rounding leaves errors that are in proportion to
their row, and that cancel each other where inputs are alike. G'G shows that within each block.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nybble.formats.trellis import BLOCK, rotate
from nybble.models.calibrate.batches import ModelInput
from nybble.models.calibrate.gptq import damping_of
from nybble.models.calibrate.substitution import float_values, substituted
from nybble.models.quantize.selection import Target
from nybble.models.quantize.weights import Weights
from nybble.nn.parametrize import as_matrix


def sensitivities(
    model: nn.Module,
    groups: Sequence[list[Target]],
    weights: Weights,
    parts: Sequence[ModelInput],
    advance: Callable[[int], object],
) -> list[float]:
    """Return what each group would cost, were its squared error as large as its weights.

    Only the ratios between them mean anything.
    """
    meters = [_Meter(weights) for _ in groups]
    makers = {
        (target.module, target.attribute): functools.partial(meter.watched, target)
        for meter, group in zip(meters, groups, strict=True)
        for target in group
    }
    with substituted(model, weights, makers):
        backpropagate(model, parts, advance)
    return [meter.cost(group) for meter, group in zip(meters, groups, strict=True)]


@torch.enable_grad()
def backpropagate(
    model: nn.Module, parts: Sequence[ModelInput], advance: Callable[[int], object]
) -> None:
    """Run a backward pass for each part, for the caller's hooks to see."""
    generator = torch.Generator().manual_seed(0)
    for part in parts:
        if (probe := _probe(part.through(model), generator)).requires_grad:
            probe.backward()
        advance(1)


def _probe(out: Any, generator: torch.Generator) -> Tensor:
    """Without logits, the cost is the squared error of the model's first output."""
    if (logits := getattr(out, "logits", None)) is None:
        first = out if isinstance(out, Tensor) else out[0]
        return (first * torch.randn(first.shape, generator=generator).to(first)).sum()
    return likelihood_of_draws(logits.flatten(0, -2).float().log_softmax(1), generator)


def likelihood_of_draws(log_probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Draw from each row, and return the sum of the draws' log-probabilities."""
    cumulative = log_probabilities.detach().exp().cumsum_(1)
    draws = torch.rand(len(cumulative), 1, generator=generator).to(cumulative.device)
    drawn = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
    return log_probabilities.gather(1, drawn).sum()


class _Meter:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._blocks = weights, torch.zeros(1, BLOCK, BLOCK)

    def watched(self, target: Target) -> Tensor:
        values = float_values(self._weights, target.module, target.attribute)
        matrix = as_matrix(target.as_held(values), target.kind == "experts")
        sizes = torch.linalg.vector_norm(matrix, dim=1, keepdim=True) / matrix.shape[1] ** 0.5
        # Not a leaf, which the graph would keep in memory.
        values = values * values.new_ones((), requires_grad=True)
        values.register_hook(functools.partial(self._add, target, sizes))
        return values

    def _add(self, target: Target, sizes: Tensor, gradient: Tensor) -> None:
        matrix = as_matrix(target.as_held(gradient), target.kind == "experts") * sizes
        blocks = nn.functional.pad(matrix, (0, -matrix.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        with torch.autocast("cpu", enabled=False):  # or the sum might not stay positive definite
            squares = torch.einsum("rbi,rbj->bij", blocks, blocks)
        self._blocks = self._blocks.to(matrix.device) + squares

    def cost(self, group: list[Target]) -> float:
        blocks = self._blocks.cpu().double()
        if not blocks.isfinite().all():
            raise ValueError(f"calibration gives {group[0].name} a NaN or infinite gradient")
        squares = blocks.diagonal(dim1=1, dim2=2)
        if not squares.any() or not any(
            target.kind in ("linear", "head", "experts") for target in group
        ):
            return float(squares.sum())
        rotated = rotate(rotate(blocks + damping_of(squares).diag_embed()).mT) / BLOCK
        return float(torch.linalg.cholesky(rotated).diagonal(dim1=1, dim2=2).square().sum())
