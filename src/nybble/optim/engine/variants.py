"""Subclasses that differ from their base in the defaults of its constructor, or settle some."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def with_defaults(**defaults: Any) -> Callable[[Class], Class]:
    """An option that the base takes only by keyword becomes the last positional parameter."""
    return lambda cls: _derive(cls, defaults, {})


def variant(
    *, bits: int | None = None, paged: bool = False, **kept: Any
) -> Callable[[Class], Class]:
    """Make a subclass settle `optim_bits` or `is_paged`, and drop those from its signature.

    Some of bitsandbytes' variants have `kept` such a parameter, with a default that means nothing.
    """
    settled = ({"optim_bits": bits} if bits else {}) | ({"is_paged": True} if paged else {})
    return lambda cls: _derive(cls, kept, settled)


def _derive(cls: Any, defaults: dict[str, Any], settled: dict[str, Any]) -> Any:
    general = getattr(cls.__init__, "unsettled", cls.__init__)
    parameters = dict(inspect.signature(general).parameters)
    for name in settled.keys() - defaults.keys():
        del parameters[name]
    for name, default in defaults.items():
        added = inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters[name] = parameters.get(name, added).replace(default=default)
    signature = inspect.Signature(sorted(parameters.values(), key=lambda item: item.kind))

    def __init__(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        given |= given.pop("options", {})
        for key, value in settled.items():
            if given.get(key, value) not in (value, defaults.get(key, value)):
                raise ValueError(f"{cls.__name__} has {key}={value}, but got {given[key]!r}")
        general(**defaults | given | settled)

    vars(__init__)["__signature__"] = signature
    cls.__init__ = __init__
    if settled:
        vars(__init__)["unsettled"] = general
        settings = ", ".join(f"{key}={value}" for key, value in settled.items())
        cls.__doc__ = f"`{cls.__base__.__name__}` with {settings}."
    return cls
