"""How much of an adapter's effect a merged model keeps.

The effect is the change from the base model's outputs to the tuned model's. What survives is the
merged model's change, projected onto it: 1 if all is kept, 0 if the model is back where it began.
Noise in other directions does not count there; the divergences show it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nybble.models.calibrate.batches import ModelInput, evaluating
from nybble.models.hub.deferred import read_once_a_call, values_of

MEASURED_TOKENS = 2048
_FLOAT_NOISE = 1e-11  # an effect below this, as a mean square, is float32's rounding
_KEPT_TOKENS = 64  # a prediction's likeliest ones; all others count as one


class NotFinite(ValueError):
    """No figure can be given for such a model."""


class Survival(NamedTuple):
    share: float | None  # None if the adapter has no effect
    kl_base: float | None = None
    kl_merged: float | None = None


def projection(base: Tensor, tuned: Tensor, merged: Tensor) -> float | None:
    effect, kept = (tuned - base).double(), (merged - base).double()
    size = float(effect.square().sum())
    return float((effect * kept).sum()) / size if size else None


class OutputProbe:
    """Observe the tuned model first; the same tokens are then followed in the others."""

    def __init__(self, batch: ModelInput) -> None:
        self._batch = batch
        self._likeliest: dict[int, Tensor] = {}

    @torch.no_grad()
    def observe(self, model: nn.Module) -> Tensor | None:
        """Return the outputs, or None if they are neither logits nor a tensor."""
        found = []
        with evaluating(model), read_once_a_call(model):
            dtype = next((x.dtype for x in model.parameters() if x.is_floating_point()), None)
            for number, part in enumerate(self._batch.parts()):
                out = part.map(lambda x: x.to(dtype) if x.is_floating_point() else x).through(model)
                if isinstance(logits := getattr(out, "logits", None), Tensor):
                    out = self._summary(number, logits) if logits.shape[-1] > 1 else logits
                elif not isinstance(out, Tensor):
                    out = getattr(out, "last_hidden_state", None)
                if out is None:
                    return None
                if not out.isfinite().all():
                    raise NotFinite("the model gives NaN or infinite outputs")
                found.append(out.float().cpu())
        return torch.cat(found)

    def _summary(self, number: int, logits: Tensor) -> Tensor:
        logs = logits.float().flatten(0, -2).log_softmax(1)
        if number not in self._likeliest:
            self._likeliest[number] = logs.topk(min(_KEPT_TOKENS, logs.shape[1] - 1)).indices
        kept = logs.gather(1, self._likeliest[number])
        rest = logs.scatter_(1, self._likeliest[number], -torch.inf).logsumexp(1, keepdim=True)
        return torch.cat([kept, rest], dim=1).clamp_min(-1e4)

    def survival(self, base: Tensor, tuned: Tensor, merged: Tensor) -> Survival:
        if not self._likeliest:
            return Survival(projection(base, tuned, merged))
        weights = tuned.double().exp()

        def in_fisher_metric(logs: Tensor) -> Tensor:
            return (logs - (weights * logs).sum(1, keepdim=True)) * weights.sqrt()

        def divergence(logs: Tensor) -> float:
            return max(0.0, float((weights * (tuned - logs)).sum(1).mean()))

        points = [in_fisher_metric(logs) for logs in (base, tuned, merged)]
        is_noise = (points[1] - points[0]).square().sum(1).mean() < _FLOAT_NOISE
        share = None if is_noise else projection(*points)
        return Survival(share, divergence(base), divergence(merged))


def sketch(weight: Tensor) -> Tensor:
    """Return the outputs of `weight` for a few random inputs, the same at each call."""
    weight = values_of(weight).flatten(1)
    inputs = torch.randn(weight.shape[1], 16, generator=torch.Generator().manual_seed(0))
    return (weight @ inputs.to(weight)).flatten().cpu()
