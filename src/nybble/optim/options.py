"""The keyword arguments that every optimizer takes, and the variants that settle some."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

from nybble.formats.state.rules import Rule
from nybble.formats.state.settings import Settings

Class = TypeVar("Class", bound=type)


class BasicOptions(TypedDict, total=False):
    percentile_clipping: int
    block_wise: bool
    skip_zeros: bool
    stochastic_rounding: bool
    seed: int
    maximize: bool
    # PyTorch's. Every step is fused and takes many tensors, and the last two must be False.
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


class Options(BasicOptions, total=False):
    max_unorm: float


# These are kept in `optimizer.args`, as bitsandbytes does. A checkpoint does not hold them.
_SHARED_KEYS = (
    *("optim_bits", "min_8bit_size", "percentile_clipping", "block_wise"),
    *("max_unorm", "skip_zeros"),
)
_GROUP_KEYS = ("maximize", "stochastic_rounding", "seed")


def sorted_options(
    owner: str, rule: Rule, options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options for `args`, and those for the groups."""
    for key in ("capturable", "differentiable"):
        if options.get(key):
            raise ValueError(f"{owner} does not support {key}=True")
    for key in options.keys() - {*_SHARED_KEYS, *rule.options, *Options.__annotations__}:
        raise TypeError(f"{owner} got an unexpected keyword argument {key!r}")
    values = Settings._field_defaults | options
    return {key: values[key] for key in _SHARED_KEYS}, {
        key: values[key] for key in (*rule.options, *_GROUP_KEYS)
    }


def variant(
    *, bits: int | None = None, paged: bool = False, **kept: Any
) -> Callable[[Class], Class]:
    """Make a subclass settle `optim_bits` or `is_paged`, and drop those from its signature.

    Some of bitsandbytes' variants have `kept` such a parameter, with a default that means nothing.
    """
    settled = ({"optim_bits": bits} if bits else {}) | ({"is_paged": True} if paged else {})

    def decorate(cls: Any) -> Any:
        general = inspect.unwrap(cls.__init__)
        parameters = [
            item.replace(default=kept.get(name, item.default))
            for name, item in inspect.signature(general).parameters.items()
            if name in kept or name not in settled
        ]
        signature = inspect.Signature(parameters, return_annotation=None)

        @functools.wraps(general)
        def __init__(*args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs).arguments
            given |= given.pop("options", {})
            for key, value in settled.items():
                if given.get(key, value) not in (value, kept.get(key, value)):
                    raise ValueError(f"{cls.__name__} has {key}={value}, but got {given[key]!r}")
            general(**given | settled)

        vars(__init__)["__signature__"] = signature
        cls.__init__ = __init__
        settings = ", ".join(f"{key}={value}" for key, value in settled.items())
        cls.__doc__ = f"`{general.__qualname__.partition('.')[0]}` with {settings}."
        return cls

    return decorate
