"""What quantizing cost: perplexity, divergence from a reference, and each layer's part in it."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import ModelError
from nybble.models.calibrate.batches import ModelInput, evaluating
from nybble.models.calibrate.sensitivity import likelihood_of_draws
from nybble.nn.parametrize import quantized_attributes
from nybble.nn.quantized_layer import QuantizedLayer


@dataclasses.dataclass(frozen=True)
class LayerError:
    """Of one quantized layer on the reference's inputs, as if no other were quantized.

    `kl` is the divergence that it would cause, estimated as half the mean square of its output's
    error along the gradient of the log-likelihood of tokens drawn from the reference.
    """

    name: str
    relative_error: float  # of its output
    kl: float


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Means over `tokens` predictions. `kl` is KL(reference || model), in nats."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None
    top_token_agreement: float | None = None
    layers: tuple[LayerError, ...] = ()


def evaluate(
    model: nn.Module, windows: list[Tensor], reference: nn.Module | None = None, layers: bool = True
) -> Evaluation:
    """Predict each token of the `windows` [1, length] but their first, from those before it."""
    sums: dict[str, float] = collections.defaultdict(float)
    tokens = sum(window.numel() - 1 for window in windows)
    meter = None if reference is None or not layers else _LayerMeter(model, reference)
    for window in windows:
        with torch.no_grad():
            ours = log_probabilities(model, window, "the model")
        following = window[0, 1:, None].to(ours.device)
        sums["loss"] -= float(ours.gather(1, following).sum())
        if reference is None:
            continue
        if meter is not None and meter.layers:
            exact = meter.measure(window)
        else:
            with torch.no_grad():
                exact = log_probabilities(reference, window, "the reference")
        if exact.shape != ours.shape:
            raise ModelError(
                f"the model has {ours.shape[1]} tokens, but the reference {exact.shape[1]}"
            )
        exact = exact.to(ours.device)
        sums["reference loss"] -= float(exact.gather(1, following).sum())
        sums["agreement"] += float((ours.argmax(1) == exact.argmax(1)).sum())
        sums["kl"] += float((exact - ours).mul_(exact.exp()).sum())

    if reference is None:
        return Evaluation(tokens, _perplexity(sums["loss"] / tokens))
    return Evaluation(
        tokens,
        _perplexity(sums["loss"] / tokens),
        _perplexity(sums["reference loss"] / tokens),
        max(0.0, sums["kl"] / tokens),
        sums["agreement"] / tokens,
        () if meter is None else meter.results(tokens),
    )


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # JSON has no infinity


def log_probabilities(model: nn.Module, window: Tensor, name: str) -> Tensor:
    """Return float32 [length - 1, vocabulary], all finite."""
    with evaluating(model):
        logits = ModelInput((window,), {}).through(model).logits[0, :-1].float()
    if not logits.detach().amax(1).isfinite().all():
        raise ModelError(f"{name} gives NaN or infinite logits")
    return logits.log_softmax(1).clamp_min(-1e4)  # some models rule tokens out by -inf


class _LayerMeter:
    def __init__(self, model: nn.Module, reference: nn.Module) -> None:
        self._reference = reference
        twins = dict(reference.named_modules())
        self.layers = {
            name: (module, twins[name])
            for name, module in model.named_modules()
            if (isinstance(module, QuantizedLayer) or quantized_attributes(module))
            and name in twins
        }
        # The squares of the errors and of the outputs, and twice the divergence.
        self._sums: dict[str, list[Any]] = collections.defaultdict(lambda: [0.0, 0.0, 0.0])
        self._generator = torch.Generator().manual_seed(0)

    def measure(self, window: Tensor) -> Tensor:
        """Return the reference's log-probabilities."""
        with self._hooked(), torch.enable_grad():
            exact = log_probabilities(self._reference, window, "the reference")
            likelihood = likelihood_of_draws(exact, self._generator)
            if likelihood.requires_grad:
                likelihood.backward()
        return exact.detach()

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for parameter in self._reference.parameters():
                if parameter.requires_grad:
                    stack.callback(parameter.requires_grad_)
                    parameter.requires_grad_(False)
            for name, (_, twin) in self.layers.items():
                hook = functools.partial(self._compare, name)
                stack.enter_context(twin.register_forward_hook(hook, with_kwargs=True))
            yield

    def _compare(self, name: str, twin: nn.Module, args: Any, kwargs: Any, out: Any) -> Any:
        if not isinstance(out, Tensor):
            return None
        sums = self._sums[name]
        with torch.no_grad():
            try:
                error = self.layers[name][0](*args, **kwargs).float() - out
            except (IndexError, RuntimeError, ValueError) as cause:
                if isinstance(cause, torch.OutOfMemoryError):
                    raise
                raise ModelError(f"the reference does not match the model at {name}") from cause
            sums[0] += error.square().sum()
            sums[1] += out.float().square().sum()

        def on_gradient(gradient: Tensor) -> None:
            sums[2] += (gradient * error).sum(-1).square().sum()

        if not out.requires_grad:
            out = out.detach().requires_grad_().clone()  # a leaf could not be changed in place
        out.register_hook(on_gradient)
        return out

    def results(self, tokens: int) -> tuple[LayerError, ...]:
        found = {name: map(float, self._sums[name]) for name in self.layers if name in self._sums}
        results = []
        for name, (error, size, divergence) in found.items():
            if not math.isfinite(error + size + divergence):
                raise ModelError(f"the error of {name} is NaN or infinite")
            relative = math.sqrt(error / size) if size else float(error > 0)
            results.append(LayerError(name, relative, divergence / (2 * tokens)))
        return tuple(results)
