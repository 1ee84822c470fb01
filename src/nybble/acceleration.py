"""The one switch that makes an unchanged transformers model faster."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from nybble.generation.answers import LEFT_TO_TRANSFORMERS, own_generate
from nybble.generation.obstacles import obstacle_to_decoder, reason_for_no_gain
from nybble.models.annotations import Model
from nybble.models.families import family_of
from nybble.training import switch


class _Generate:
    """Stands in a model for its method `generate`. Unlike a closure, it follows a copy of it."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return generate_with_decoder(self._model, own_generate(self._model), args, kwargs)


def generate_with_decoder(
    model: Model, generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call transformers' `generate` of `model`, with the decoder if that can do the call."""
    from nybble.generation.token_loop import TokenLoop, Unserved

    if kwargs.get("custom_generate") is None:
        try:
            if reason := reason_for_no_gain(model):
                raise Unserved(reason)
            if len(args) > 2:
                raise Unserved("the decoder takes the options of generate only by name")
            named = dict(zip(("inputs", "generation_config"), args, strict=False))
            return TokenLoop(None, _warn).generate(model, generate, **named, **kwargs)
        except Unserved as error:
            _warn(f"{LEFT_TO_TRANSFORMERS}: {error}")
    return generate(*args, **kwargs)


def accelerating(environment: dict[str, str]) -> dict[str, str]:
    """Return `environment`, changed so that Python started in it accelerates every model."""
    site = str(Path(__file__).with_name("generation") / "site")
    paths = [site, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    return environment | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}


def _warn(notice: str) -> None:
    warnings.warn(f"nybble is {notice}", RuntimeWarning, stacklevel=1)


@dataclasses.dataclass(frozen=True)
class Acceleration:
    """What `accelerate` changed, and why it left the rest."""

    model: nn.Module = dataclasses.field(repr=False)
    changed: tuple[str, ...]
    unchanged: dict[str, str]

    @property
    def training(self) -> switch.TrainingReport:
        """What a training step would fuse, with the adapters that the model has now."""
        return switch.survey(self.model)

    def __str__(self) -> str:
        lines = [f"{name} uses nybble's decoder" for name in self.changed]
        lines += [f"{name} is unchanged: {reason}" for name, reason in self.unchanged.items()]
        return "\n".join([*lines, str(self.training)])

    def undo(self) -> None:
        """Give the model its own `generate` back, and each module its own `forward`."""
        if isinstance(vars(self.model).get("generate"), _Generate):
            del vars(self.model)["generate"]
        switch.switch_off(self.model)


def accelerate(
    model: nn.Module, *, compute: str | None = None, offload: bool = False
) -> Acceleration:
    """Make `model` train faster in less memory, and let its `generate` use nybble's decoder.

    `model` is a transformers model, quantized or not, or a peft model. Adapters may be added
    before or after. A call that the decoder cannot do goes to transformers, with a warning that
    says why.

    Args:
        compute: "fp8" or "int8" multiplies quantized weights by 512 or more tokens in 8 bits,
            which changes the results a little. Where there is no FP8, int8 is used.
        offload: keep the inputs of checkpointed blocks in host memory.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a model, got {type(model).__name__}")
    base: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    switch.switch_on(base, compute, offload)
    if not hasattr(base, "generate"):
        return Acceleration(base, (), {})
    if family_of(base) is None:
        return Acceleration(base, (), {"generate": str(obstacle_to_decoder(base))})
    if reason := reason_for_no_gain(base):
        return Acceleration(base, (), {"generate": reason})
    if not isinstance(vars(base).setdefault("generate", _Generate(base)), _Generate):
        return Acceleration(base, (), {"generate": "the model has a `generate` of its own"})
    return Acceleration(base, ("generate",), {})


def accelerate_training(model: Model) -> None:
    """For `nybble run --accelerate`, when a model is first about to be trained."""
    if not switch.is_on(model):
        switch.switch_on(model)
        print(f"nybble: {type(model).__name__}: {switch.survey(model)}", file=sys.stderr)
