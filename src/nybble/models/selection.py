"""Which layers of a model can be quantized, and why the others cannot."""

import collections
import fnmatch
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from nybble.formats.scales import FLOAT_DTYPES
from nybble.nn.quantized_layer import QuantizedLayer

# Classes whose `forward` is the plain product.
_PLAIN_LINEARS = (
    "torch.nn.modules.linear.Linear",
    "transformers.pytorch_utils.Conv1D",
    "transformers.models.falcon.modeling_falcon.FalconLinear",
)
_READ_DIRECTLY = "its parent reads the weight directly"


class Selection(NamedTuple):
    layers: dict[str, Any]  # a layer that stands in several places appears once
    skipped: dict[str, str]


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is stored as [in, out]."""
    utils = sys.modules.get("transformers.pytorch_utils")
    return utils is not None and isinstance(module, utils.Conv1D)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def _matches(name: str, pattern: str) -> bool:
    """Whether `pattern` spells whole dotted parts of `name`, anywhere in it."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select_layers(model: nn.Module, skip: Iterable[str] | None) -> Selection:
    names_of: dict[nn.Module, list[str]] = collections.defaultdict(list)
    owners: dict[int, list[nn.Module]] = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names_of[module].append(name)
    for module in names_of:
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(module)

    excluded = _excluded(model, names_of, skip)
    reasons = {
        module: _obstacle(module) or excluded.get(module)
        for module in names_of
        if is_linear(module)
    }
    layers: dict[str, Any] = {}
    skipped: dict[str, str] = {}
    for module, (name, *_) in names_of.items():
        if module not in reasons:
            skipped |= _other_weights(name, module)
            continue
        reason = reasons[module]
        # Quantizing one side of a tie would add a copy and save nothing.
        for owner in owners.get(id(module._parameters.get("weight")), ()):
            alike = reasons.get(owner, "") is None and is_conv1d(owner) == is_conv1d(module)
            if reason is None and not alike:
                reason = f"its weight is tied to {names_of[owner][0]}"
        if reason is None:
            layers[name] = module
        else:
            skipped[name] = reason
    return Selection(layers, skipped)


def _obstacle(layer: Any) -> str | None:
    if isinstance(layer, QuantizedLayer):
        return "quantized already"
    definer = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    if "forward" in vars(layer) or f"{definer.__module__}.{definer.__name__}" not in _PLAIN_LINEARS:
        return "it has a forward method of its own"
    if type(layer._parameters.get("weight")) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if layer.weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {layer.weight.dtype}"
    if {*layer._parameters, *layer._buffers, *layer._modules} - {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    return None


def _excluded(
    model: nn.Module, names_of: dict[nn.Module, list[str]], skip: Iterable[str] | None
) -> dict[Any, str]:
    """Return the modules that could be quantized but should not be."""

    def matching(pattern: str) -> list[nn.Module]:
        return [
            module
            for module, names in names_of.items()
            if any(_matches(name, pattern) for name in names)
        ]

    excluded: dict[Any, str] = {}
    for pattern in [skip] if isinstance(skip, str) else skip or ():
        if not (modules := matching(pattern)):
            raise ValueError(f"skip entry {pattern!r} matches no module of the model")
        excluded |= dict.fromkeys(modules, "in the skip list")
    excluded |= dict.fromkeys(matching("dt_proj"), _READ_DIRECTLY)  # in Mamba and its kin
    heads = matching("lm_head")
    for module in names_of:
        if isinstance(module, nn.MultiheadAttention):
            excluded[module.out_proj] = _READ_DIRECTLY
        for name in getattr(module, "adapter_layer_names", ()):  # peft's
            adapters = getattr(module, name, None)
            if isinstance(adapters, nn.Module):
                excluded |= dict.fromkeys(adapters.modules(), "an adapter, which is to be trained")
        if hasattr(module, "get_output_embeddings"):
            heads.append(module.get_output_embeddings())  # type: ignore[operator]
        for pattern in getattr(module, "_keep_in_fp32_modules", None) or ():
            excluded |= dict.fromkeys(matching(pattern), "the model asks for full precision here")
    return dict.fromkeys(heads, "the output head, where errors cost the most") | excluded


def _other_weights(name: str, module: nn.Module) -> dict[str, str]:
    if isinstance(module, QuantizedLayer):
        return {name: "quantized already"}
    reason = f"not a linear layer ({type(module).__name__})"
    return {
        (name if key == "weight" else f"{name}.{key}".lstrip(".")): reason
        for key, parameter in module.named_parameters(recurse=False)
        if parameter.is_floating_point()
        and not nn.parameter.is_lazy(parameter)
        and parameter.dim() > 1
    }
