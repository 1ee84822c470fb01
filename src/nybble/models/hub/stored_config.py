"""The `quantization_config` of a transformers model, which says how its folder is to be read."""

import dataclasses
import re
import sys
from typing import Any, TypeGuard

from torch import nn

from nybble.formats.weight import ALL_FORMATS
from nybble.internals.transformers import forget_quantization, keep_own_names, tied_names
from nybble.models.annotations import Model
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.selection import is_linear, kind_of
from nybble.nn.parametrize import quantized_attributes
from nybble.nn.quantized_layer import QuantizedLayer

# Stands in place of `quant_method` where only nybble can read the folder. transformers then
# refuses it, whereas under an unknown method it would take the codes for weights.
LOADER_KEY = "load_with"
MERGED_MARK = "merged_adapter"  # in the configuration; such a model is not quantized unasked
BASE_TAG = "nybble-base:"


def is_transformers_model(model: nn.Module) -> TypeGuard[Model]:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(model, transformers.PreTrainedModel)


def stock_obstacles(model: nn.Module, recipe: Recipe) -> tuple[str, ...]:
    """Return what the model holds that transformers with bitsandbytes would not load."""
    found, unquantized = [], tuple(_unquantized_layers(model))
    if (stock := recipe.format().stock_settings()) is None:
        found.append(_layers_in(recipe.quant))
    for name, module in model.named_modules():
        for attribute in quantized_attributes(module):
            found.append(f"quantized {kind_of(module, attribute) or 'experts'}")
        if type(module).__name__ == "Llama4TextExperts":  # which transformers expects unfused
            found.append("Llama 4's fused experts")
        if not isinstance(module, QuantizedLayer):
            continue
        format = packed.format if (packed := module.packed_weight()) else recipe.format()
        if isinstance(module, nn.Embedding):
            found.append("quantized embeddings")
        elif (settings := format.stock_settings()) is None:
            found.append(_layers_in(format.name))
        elif stock and settings["load_in_8bit"] != stock["load_in_8bit"]:
            found.append("layers in both 4 and 8 bits")
        elif getattr(module, "source_cls", nn.Linear).__name__ not in ("Linear", "Conv1D"):
            found.append(f"quantized {vars(module)['source_cls'].__name__} layers")
        elif name.endswith(unquantized):  # as transformers matches its skip list
            found.append("a skipped layer whose name is the end of a quantized one's")
    return tuple(dict.fromkeys(found))


def _layers_in(name: str) -> str:
    return "layers in trellis codes" if ALL_FORMATS[name].is_rotated else f"layers in {name}"


def stock_warnings(model: nn.Module) -> list[str]:
    """Return what loads in transformers with bitsandbytes, but may not work there."""
    for layer in model.modules():
        weight = layer.packed_weight() if isinstance(layer, QuantizedLayer) else None
        if weight and (warning := weight.format.stock_warning(weight)):
            return [warning]
    return []


def _unquantized_layers(model: nn.Module) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if is_linear(module) and not isinstance(module, QuantizedLayer)
    ]


def own_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the `quantization_config` of a folder that only nybble can read."""
    return {
        LOADER_KEY: "nybble.load_model",
        "quant": recipe.quant,
        "experts": recipe.quant_of("experts"),
        "bnb_4bit_use_double_quant": bool(recipe.compress_statistics),
        "llm_int8_threshold": float(recipe.threshold),
    }


def repacked_settings(method: str) -> dict[str, Any]:
    """The same for a model from another tool's checkpoint, which is saved as nybble holds it."""
    return {LOADER_KEY: "nybble.load_model", "repacked_from": method}


def describe_in_config(model: Model, recipe: Recipe, needs_nybble: bool) -> None:
    """Without this, `from_pretrained` would take the codes of a saved model for weights."""
    stock, dtype = recipe.format().stock_settings(), recipe.compute_dtype or model.dtype
    if needs_nybble or stock is None:
        model.config.quantization_config = own_settings(recipe)
        keep_own_names(model)
        return
    model.config.quantization_config = {
        "quant_method": "bitsandbytes",
        **stock,
        "bnb_4bit_use_double_quant": bool(recipe.compress_statistics),
        "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        "bnb_4bit_quant_storage": str(recipe.quant_storage).removeprefix("torch."),
        "llm_int8_threshold": float(recipe.threshold),
        "llm_int8_skip_modules": [*_unquantized_layers(model), _all_other_layers(model)],
    }


def _all_other_layers(model: Model) -> str:
    """Return a pattern for all layers but the quantized ones, with or without the base's prefix.

    The class for another task has layers that this model lacks, and they must not be quantized.
    """
    prefix = f"{model.base_model_prefix}."

    def spelled(name: str) -> str:
        return re.escape(name.removeprefix(prefix))

    def numbered(name: str) -> str:
        return re.sub(r"\b\d+\b", r"\\d+", spelled(name))

    layers = (name for name, x in model.named_modules() if isinstance(x, QuantizedLayer))
    kinds = sorted(set(map(numbered, layers)))
    exceptions = [spelled(x) for x in _unquantized_layers(model) if numbered(x) in kinds]
    unless = f"(?!(?:{'|'.join(exceptions)})$)" if exceptions else ""
    return f"(?!(?:{re.escape(prefix)})?{unless}(?:{'|'.join(kinds)})$).+"


def tag_as_base(model: Model, recipe: Recipe, has_skipped: bool) -> None:
    """peft writes a model's tags into an adapter's README, where `nybble merge` finds this one."""
    plain = Recipe(recipe.quant, "absmax")
    is_plain = not has_skipped and dataclasses.replace(recipe, compute_dtype=None) == plain
    model.model_tags = [
        *(model.model_tags or ()),
        BASE_TAG + (recipe.quant if is_plain else "other"),
    ]


def stored_recipe(settings: dict[str, Any]) -> Recipe | None:
    """Return the settings that matter for loading, or None for another library's format."""
    is_int8 = settings.get("load_in_8bit") or settings.get("_load_in_8bit")
    is_4bit = settings.get("load_in_4bit") or settings.get("_load_in_4bit")
    if LOADER_KEY in settings:
        quant = settings.get("quant", "nf4")
    elif is_int8 or is_4bit:
        quant = "int8" if is_int8 else settings.get("bnb_4bit_quant_type", "fp4")
    else:
        return None
    threshold = settings.get("llm_int8_threshold", 6.0)
    return Recipe(quant, experts=settings.get("experts"), threshold=threshold)


def forget_in_config(model: nn.Module) -> None:
    if is_transformers_model(model):
        model.model_tags = [tag for tag in model.model_tags or () if not tag.startswith(BASE_TAG)]
        forget_quantization(model)


def forget_broken_ties(model: Model) -> None:
    """`from_pretrained` would tie them again."""
    ties = tied_names(model)
    tensors = dict(model.named_parameters(remove_duplicate=False))
    for target, source in list(ties.items()):
        if tensors.get(target) is not tensors.get(source):
            del ties[target]
            model.config.tie_word_embeddings = False
