"""The one switch that makes an unchanged transformers model faster."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from nybble.generation.answers import LEFT_TO_TRANSFORMERS, own_generate
from nybble.generation.obstacles import obstacle_to_decoder, reason_for_no_gain
from nybble.models.annotations import Model
from nybble.models.families import family_of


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

    def __str__(self) -> str:
        lines = [f"{name} uses nybble's decoder" for name in self.changed]
        lines += [f"{name} is unchanged: {reason}" for name, reason in self.unchanged.items()]
        return "\n".join(lines)

    def undo(self) -> None:
        """Give the model transformers' own `generate` back."""
        if isinstance(vars(self.model).get("generate"), _Generate):
            del vars(self.model)["generate"]


def accelerate(model: nn.Module) -> Acceleration:
    """Let `model.generate`, and so pipelines, use nybble's decoder wherever the options allow it.

    `model` is a transformers model, quantized or not, or a peft model around one. A call that the
    decoder cannot do goes to transformers, with a warning that says why.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "generate"):
        raise TypeError(f"accelerate takes a model that has `generate`, got {type(model).__name__}")
    base: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if family_of(base) is None:
        return Acceleration(base, (), {"generate": str(obstacle_to_decoder(base))})
    if reason := reason_for_no_gain(base):
        return Acceleration(base, (), {"generate": reason})
    if not isinstance(vars(base).setdefault("generate", _Generate(base)), _Generate):
        return Acceleration(base, (), {"generate": "the model has a `generate` of its own"})
    return Acceleration(base, ("generate",), {})
