"""Subclasses that differ from their base in the defaults of its constructor, or settle some."""

import inspect
from typing import Any


def derive_constructor(cls: Any, defaults: dict[str, Any], settled: dict[str, Any]) -> None:
    """Give `cls` its base's constructor, with other `defaults` and without what is `settled`.

    A default for what the base takes only by keyword adds a last positional parameter. A settled
    parameter with a default stays in the signature, as in bitsandbytes, where it means nothing.
    """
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
        settings = ", ".join(f"{key}={value!r}" for key, value in settled.items())
        cls.__doc__ = f"`{cls.__base__.__name__}` with {settings}."
