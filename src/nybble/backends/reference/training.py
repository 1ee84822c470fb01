"""The work between a transformer's products and at its loss, with the gradients.

The CPU trains with these, so they work in place where they can.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _unit_rows(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the rows divided by their RMS, and the inverse of that."""
    x = x.detach().float()
    inverse = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return x * inverse, inverse


def _factors(weight: Tensor, offset: float) -> Tensor:
    return weight.detach().float() + offset if offset else weight.detach()


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, _: Any, out: Tensor) -> None:
    torch.mul(_unit_rows(x, eps)[0], _factors(weight, offset), out=out)


def rms_norm_backward(
    x: Tensor, weight: Tensor, eps: float, offset: float, grad: Tensor, *outs: Tensor
) -> None:
    (unit, inverse), factors = _unit_rows(x, eps), _factors(weight, offset)
    pull = grad.detach().float() * factors
    pull.addcmul_(unit, (pull * unit).mean(-1, keepdim=True), value=-1)
    torch.mul(pull, inverse, out=outs[0])
    torch.mul(unit, factors, out=outs[1])


def gated_backward(both: Tensor, activation: str, grad: Tensor, *results: Tensor) -> None:
    x, up, grad = (item.detach().float() for item in (*both.chunk(2, -1), grad))
    outs = *results[0].chunk(2, -1), results[1]
    if activation == "silu":
        value, slope = functional.silu(x), torch.ops.aten.silu_backward(grad, x)
    else:
        value = functional.gelu(x, approximate="tanh")
        slope = torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
    for first, second, out in zip((slope, value, value), (up, grad, up), outs, strict=True):
        torch.mul(first, second, out=out)


def _rotate(
    sources: Sequence[Tensor], cosines: Tensor, sines: Tensor, sign: int, outs: Sequence[Tensor]
) -> None:
    pairs = cosines.shape[-1] // 2
    cosines, sines = (item.detach()[:, :, None, :pairs].float() for item in (cosines, sines))
    sizes = [pairs, pairs, outs[0].shape[-1] - 2 * pairs]
    for heads, out in zip(sources[:2], outs[:2], strict=True):
        (first, second, rest), parts = heads.detach().split(sizes, -1), out.split(sizes, -1)
        torch.addcmul(first * cosines, second, sines, value=-sign, out=parts[0])
        torch.addcmul(second * cosines, first, sines, value=sign, out=parts[1])
        parts[2].copy_(rest)
    outs[2].copy_(sources[2].detach())


def rotate(heads: Tensor, _: int, cosines: Tensor, sines: Tensor, *outs: Tensor) -> None:
    _rotate(heads.split([out.shape[2] for out in outs], 2), cosines, sines, 1, outs)


def rotate_backward(*tensors: Tensor) -> None:
    *grads, cosines, sines, out = tensors
    _rotate(grads, cosines, sines, -1, out.split([grad.shape[2] for grad in grads], 2))


def cross_entropy(
    scores: Tensor, targets: Tensor, ignored: int, scale: float, cap: float, *rest: Tensor
) -> None:
    (gain, losses), scores = rest, scores.detach()
    logits = scores.float() if scale == 1 else scores.float().mul_(scale)
    if cap:
        slopes = logits.tanh_().square().neg_().add_(1).mul_(cap)
        logits.mul_(cap)
    places = targets.clamp(0, scores.shape[1] - 1)[:, None]
    picked = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, places)
    totals = logits.exp_().sum(-1, keepdim=True).where(places == targets[:, None], torch.nan)
    logits.scatter_add_(1, places, -totals).mul_(gain.detach() * scale / totals)
    scores.copy_(logits.mul_(slopes) if cap else logits)
    losses.copy_((totals.log() - picked)[:, 0])
    for result in (scores, losses):
        result[targets == ignored] = 0


KERNELS = (rms_norm, rms_norm_backward, gated_backward, rotate, rotate_backward, cross_entropy)
