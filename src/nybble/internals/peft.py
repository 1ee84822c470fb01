"""What nybble uses of peft beyond its docs."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from nybble.internals import checked
from nybble.internals.imports import after_import

_METHODS = (
    "ParamWrapper._activate_lora",
    *("ParamWrapper.merge", "ParamWrapper.unmerge", "ParamWrapper.get_delta_factors"),
)


def around_parameter_adapters(
    injecting: Callable[..., Any], activating: Callable[..., Any], merging: Callable[..., Any]
) -> None:
    """Once peft is imported, let these wrap the steps of its LoRA on `target_parameters`.

    Each gets peft's own method, and then that method's arguments.
    """

    def wrap(layer: Any) -> None:
        def look_up() -> Any:
            from peft.tuners.tuners_utils import BaseTuner

            operator.attrgetter(*_METHODS)(layer)
            return BaseTuner

        if (tuner := checked("peft's adapters of parameters", look_up, None)) is not None:
            _wrap(tuner, "inject_adapter", injecting)
            _wrap(layer.ParamWrapper, "_activate_lora", activating)
            _wrap(layer.ParamWrapper, "merge", merging)
            _wrap(layer.ParamWrapper, "unmerge", merging)

    after_import("peft.tuners.lora.layer", wrap)


def around_layer_adapters(decoding: Callable[..., Any], merging: Callable[..., Any]) -> None:
    """Like the above, for how DoRA reads a layer's weight, and for merging into a layer."""

    def wrap_dora(dora: Any) -> None:
        name = "dequantize_module_weight"
        if checked("peft's way of reading a weight for DoRA", lambda: getattr(dora, name), None):
            _wrap(dora, name, decoding)

    def wrap_layers(lora: Any) -> None:
        _wrap(lora.Linear, "merge", merging)
        _wrap(lora.Embedding, "merge", merging)

    after_import("peft.tuners.lora.dora", wrap_dora)
    after_import("peft.tuners.lora", wrap_layers)


def _wrap(cls: Any, name: str, around: Callable[..., Any]) -> None:
    method = getattr(cls, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    setattr(cls, name, wrapped)


def is_parameter_adapter(layer: Any) -> bool:
    return type(layer).__name__ == "ParamWrapper" and type(layer).__module__.startswith("peft.")


def delta_factors(wrapper: Any, adapter: str) -> tuple[Any, Any]:
    """Return the two stacks whose product the adapter adds to its parameter."""
    left, right, scaling = wrapper.get_delta_factors(adapter)
    return left, right * scaling
