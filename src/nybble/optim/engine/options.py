"""The keyword arguments that every optimizer takes."""

from typing import Any, TypedDict

from nybble.formats.state.rules import Rule
from nybble.formats.state.settings import Settings


class BasicOptions(TypedDict, total=False):
    percentile_clipping: int
    block_wise: bool
    skip_zeros: bool
    stochastic_rounding: bool
    seed: int
    maximize: bool
    step_in_backward: bool
    capturable: bool
    # PyTorch's. Every step is fused and takes many tensors, and the last must be False.
    foreach: bool | None
    fused: bool | None
    differentiable: bool


class Options(BasicOptions, total=False):
    max_unorm: float


# These hold for a whole optimizer, as its attributes. A checkpoint does not hold them.
MODES = "is_paged", "capturable", "step_in_backward"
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
    if options.get("differentiable"):
        raise ValueError(f"{owner} does not support differentiable=True")
    for key in options.keys() - {*_SHARED_KEYS, *rule.options, *Options.__annotations__}:
        raise TypeError(f"{owner} got an unexpected keyword argument {key!r}")
    values = Settings._field_defaults | options
    return {key: values[key] for key in _SHARED_KEYS}, {
        key: values[key] for key in (*rule.options, *_GROUP_KEYS)
    }


def passed_on(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's `locals()`, with its `**options` among them, for its base's."""
    named = arguments.keys() - {"self", "__class__", "options"}
    return {name: arguments[name] for name in named} | arguments["options"]


def by_name(betas: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if betas is not None and not (isinstance(betas, tuple | list) and len(betas) == len(names)):
        raise ValueError(f"betas must be ({', '.join(names)}), got {betas!r}")
    return dict(zip(names, betas or (), strict=False))
