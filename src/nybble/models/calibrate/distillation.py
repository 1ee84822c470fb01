"""Tuning a quantized model's scales and norms, so that its output comes near the float model's.

The codes stay as they are. The text is written by the model itself, so there is always enough of
it, and it is on the subjects that the model knows.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nybble import ops
from nybble.formats.weight import PackedWeight
from nybble.internals.transformers import CACHE_NAMES
from nybble.models.annotations import Model
from nybble.models.calibrate.batches import ModelInput
from nybble.models.calibrate.substitution import Place, float_values, substituted
from nybble.models.quantize.journal import Journal
from nybble.models.quantize.selection import Target
from nybble.models.quantize.weights import Weights

# A sample goes on from a few tokens of the calibration text. Short ones need a small cache.
_SEED, _SAMPLE, _SAMPLES_AT_ONCE = 8, 128, 128
_RATE = 1e-3  # three times as much made SmolLM2-135M-Instruct worse
_HELD_OUT = 16  # one window in so many tests the result
_SECONDS_BETWEEN_SAVES = 120

Quantized = Sequence[tuple[list[Target], PackedWeight]]
Makers = Mapping[Place, Callable[[], Tensor]]


def sample_windows(
    model: Model,
    quantized: Quantized,
    weights: Weights,
    text: Tensor,
    count: int,
    advance: Callable[[int], object],
) -> Tensor:
    """Return `count` windows like those of `text`, each of several samples from the model."""
    length, generator = text.shape[1], torch.Generator().manual_seed(0)
    size, seed = min(_SAMPLE, length), min(_SEED, length // 2)
    total = count * -(-length // size)
    seeds = text.cpu().flatten().unfold(0, seed, 1)
    seeds = seeds[torch.randint(len(seeds), (total,), generator=generator)]
    seeds[:, 0] = text[0, 0] if len(text) > 1 and (text[:, 0] == text[0, 0]).all() else seeds[:, 0]
    makers = dict(_makers(quantized, {}))
    samples = []
    with substituted(model, weights, makers), torch.no_grad():
        for part in seeds.split(_SAMPLES_AT_ONCE):
            samples.append(_continued(model, part, size, generator, advance))
    return torch.cat(samples).view(count, -1)[:, :length]


def _continued(
    model: Model, tokens: Tensor, size: int, generator: torch.Generator, advance: Any
) -> Tensor:
    """`generate` would add the model's own settings for sampling, and stop at the end of a turn."""
    cache: dict[str, Any] = {}
    new = tokens
    advance(tokens.numel())
    while tokens.shape[1] < size:
        out = ModelInput((new,), {"use_cache": True, **cache}).through(model)
        cumulative = out.logits[:, -1].float().softmax(1).cumsum_(1)
        draws = torch.rand(len(tokens), 1, generator=generator).to(cumulative.device)
        new = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).cpu()
        tokens = torch.cat([tokens, new], dim=1)
        cache = dict([(name, out[name]) for name in CACHE_NAMES if name in out][:1])
        new = new if cache else tokens
        advance(len(tokens))
    return tokens


def _makers(quantized: Quantized, gains: Mapping[int, Tensor]) -> Iterator[tuple[Place, Any]]:
    def values_of(target: Target, weight: PackedWeight, gains: Tensor | None) -> Tensor:
        is_cast = gains is None and weight.codes.is_cpu and torch.is_autocast_enabled("cpu")
        is_cast &= target.kind in ("linear", "head")
        values = ops.dequantize(weight, torch.bfloat16 if is_cast else torch.float32)
        if gains is not None:
            values = (values.view(gains.numel(), -1) * gains.view(-1, 1)).view_as(values)
        return target.as_held(values)

    for index, (group, weight) in enumerate(quantized):
        for target in group:
            make = functools.partial(values_of, target, weight, gains.get(index))
            yield (target.module, target.attribute), make


class Distillation:
    def __init__(self, model: Model, quantized: Quantized, weights: Weights) -> None:
        self._model, self._quantized, self._weights = model, quantized, weights
        found = (weight.format.gains_for(weight) for _, weight in quantized)
        self._gains = {at: x for at, x in enumerate(found) if x is not None and x.numel()}
        norms = [module for module in model.modules() if _is_norm(module)]
        self._norms = {x: torch.ones_like(float_values(weights, x, "weight")) for x in norms}
        self._tuned = [x.requires_grad_() for x in (*self._gains.values(), *self._norms.values())]
        self._makers = dict(_makers(quantized, self._gains))
        self._makers |= {(x, "weight"): functools.partial(self._norm_of, x) for x in norms}

    def _norm_of(self, module: nn.Module) -> Tensor:
        return float_values(self._weights, module, "weight") * self._norms[module]

    def run(
        self, windows: Tensor, journal: Journal, advance: Callable[[int], object]
    ) -> tuple[list[PackedWeight], float, float]:
        """Return the weights, and the divergence on held-out windows before and after.

        The model's norms are changed in place. If tuning did not help, all stays as it was.
        """
        held_out, windows = windows.tensor_split([-(-len(windows) // _HELD_OUT)])
        before = self._mean_divergence(held_out, self._makers)
        advance(held_out.numel())
        if self._tuned:
            self._train(windows, journal, advance)
        # Storing rounds the scales and the norms, which can undo what tuning has gained.
        with torch.no_grad():
            tuned = [
                (group, x.format.rescaled(x, self._gains[at]) if at in self._gains else x)
                for at, (group, x) in enumerate(self._quantized)
            ]
            norms: dict[Any, Tensor] = {
                x: self._norm_of(x).to(x.get_parameter("weight").dtype) for x in self._norms
            }
            makers = dict(_makers(tuned, {})) | {(x, "weight"): norms[x].float for x in norms}
            if not (after := self._mean_divergence(held_out, makers)) < before:
                return [weight for _, weight in self._quantized], before, before
            for module, values in norms.items():
                module.weight.copy_(values)
        return [weight for _, weight in tuned], before, after

    def _train(self, windows: Tensor, journal: Journal, advance: Callable[[int], object]) -> None:
        optimizer, first = torch.optim.Adam(self._tuned, betas=(0.8, 0.95), eps=1e-12), 0
        if saved := journal.read("tuning"):
            first, values, state = saved
            optimizer.load_state_dict(state)
            for tensor, value in zip(self._tuned, values, strict=True):
                tensor.data.copy_(value)
        advance(windows[:first].numel())
        saved_at = time.monotonic()
        for step in range(first, len(windows)):
            share = min((step + 1) / 4, 1 - step / len(windows))
            optimizer.param_groups[0]["lr"] = _RATE * share
            with torch.enable_grad():
                self._divergence(windows[step], self._makers, learns=True)
            if math.isfinite(
                nn.utils.get_total_norm([x.grad for x in self._tuned if x.grad is not None])
            ):
                optimizer.step()
            optimizer.zero_grad()
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                journal.write("tuning", (step + 1, self._tuned, optimizer.state_dict()))
                saved_at = time.monotonic()
            advance(windows.shape[1])

    @torch.no_grad()
    def _mean_divergence(self, windows: Tensor, makers: Makers) -> float:
        return sum(self._divergence(window, makers) for window in windows) / len(windows)

    def _divergence(self, window: Tensor, makers: Makers, learns: bool = False) -> float:
        def log_probabilities() -> Tensor:
            logits = ModelInput((window[None],), {}).through(self._model).logits[0]
            # Some models rule tokens out by -inf.
            return logits.float().log_softmax(1).clamp_min(-1e4)

        with substituted(self._model, self._weights, {}), torch.no_grad():
            exact = log_probabilities()
        with substituted(self._model, self._weights, makers):
            loss = (exact.exp() * (exact - log_probabilities())).sum() / len(exact)
            if learns:
                loss.backward()
        return float(loss.detach())


def _is_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    is_vector = type(weight) is nn.Parameter and weight.dim() == 1 and not module._modules
    return is_vector and "norm" in type(module).__name__.lower()
