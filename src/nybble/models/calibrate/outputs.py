"""Which errors in a layer's outputs matter to the model, so that its rows can cancel each other's.

With G the gradients of the outputs, an error E of the weight costs about |G E X'|^2 (YAQA: Tseng
et al., 2025). gptq takes care of the inputs X. The rows are then rounded in a few sets, of which
each aims at what best makes up for the errors of those before it.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nybble import ops
from nybble.formats.weight import PackedWeight
from nybble.models.calibrate.batches import ModelInput
from nybble.models.calibrate.gptq import damping_of, gram
from nybble.models.calibrate.sensitivity import backpropagate
from nybble.models.calibrate.substitution import substituted
from nybble.models.quantize.selection import Target
from nybble.models.quantize.weights import Weights

ROW_SETS = 8


def output_hessians(
    model: nn.Module,
    layers: Sequence[Target],
    weights: Weights,
    parts: Sequence[ModelInput],
    advance: Callable[[int], object],
) -> dict[str, Tensor]:
    """Return G'G for each layer that has no more outputs than inputs.

    Those of the others would be large, and their gradients are nearly uncorrelated.
    """
    hessians: dict[str, Tensor] = {}

    def add(name: str, gradient: Tensor) -> None:
        with torch.autocast("cpu", enabled=False):
            square = gram(gradient.float().reshape(-1, gradient.shape[-1]))
        hessians[name] = square.add_(hessians.get(name, 0))

    def watch(name: str, module: nn.Module, args: Any, out: Tensor) -> Tensor:
        if not out.requires_grad:
            out = out.detach().requires_grad_().clone()  # a leaf could not be changed in place
        out.register_hook(functools.partial(add, name))
        return out

    with substituted(model, weights, {}), contextlib.ExitStack() as stack:
        for target in (target for target in layers if target.kind == "linear"):
            rows, columns = target.as_held(target.weight).shape
            if 0 < rows <= columns and rows % ROW_SETS == 0:
                hook = functools.partial(watch, target.name)
                stack.enter_context(target.module.register_forward_hook(hook))
        backpropagate(model, parts, advance)
    return {name: hessian.cpu() for name, hessian in hessians.items() if hessian.isfinite().all()}


def round_in_sets(
    wanted: Tensor, hessian: Tensor, quantize: Callable[[Tensor], PackedWeight]
) -> PackedWeight:
    """`quantize` takes some rows, and must give tensors that hold one row after the other."""
    order = hessian.diagonal().argsort(stable=True).to(wanted.device)
    hessian = hessian.to(wanted)[order[:, None], order]
    hessian.diagonal().add_(damping_of(hessian.diagonal()))
    factor, errors = torch.linalg.cholesky(hessian), wanted[order]
    parts: list[PackedWeight] = []
    size = len(wanted) // ROW_SETS
    for end in range(len(wanted), 0, -size):
        rows = slice(end - size, end)  # of `errors`, which hold their weights until they are done
        passed_on = factor[end:, rows].T @ errors[end:]
        shift = torch.linalg.solve_triangular(factor[rows, rows].T, passed_on, upper=True)
        parts.insert(0, quantize(errors[rows] + shift))
        errors[rows] -= ops.dequantize(parts[0], torch.float32)

    def in_order(tensors: tuple[Tensor, ...]) -> Tensor:
        joined = torch.cat(tensors)
        return joined.view(len(order), -1)[order.argsort()].view_as(joined)

    tensors = tuple(map(in_order, zip(*(part.tensors for part in parts), strict=True)))
    return parts[0]._replace(shape=wanted.shape, tensors=tensors)
