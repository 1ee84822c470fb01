"""Loading a folder whose weights are quantized, without bitsandbytes.

transformers gets a stand-in of one element for each quantized weight. It renames, ties and places
those as it would the real ones, and the codes then go wherever their stand-in went.
"""

import collections
import contextlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble.errors import ModelError, is_our_mistake
from nybble.formats.untrusted import stored_tensor
from nybble.formats.weight import FORMATS, PackedWeight
from nybble.internals.transformers import keep_own_names
from nybble.models.annotations import Config, Model
from nybble.models.experts.stack import TRANSPOSED, swapped
from nybble.models.hub import stored_config
from nybble.models.hub.sources import Source, quantization_of, read_tensors
from nybble.models.quantize.edits import refuse_edits
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.replacement import LayerReplacer
from nybble.models.quantize.selection import Target, is_conv1d, kind_of, name_of


class _Stored(NamedTuple):
    weight: PackedWeight
    storage: torch.dtype  # of the codes in the checkpoint
    transposed: bool = False  # a stack of experts


def load_prequantized(
    source: Source, config: Config, device: torch.device, dtype: torch.dtype
) -> Model:
    from transformers import GenerationConfig

    settings: Any = quantization_of(config)
    with source.reading():
        if (recipe := stored_config.stored_recipe(settings)) is None:
            raise ModelError(
                f"{source.name} is quantized already, by {settings.get('quant_method')}, "
                "whose format nybble does not read"
            )
        for holder in config, config.get_text_config(decoder=True):
            vars(holder).pop("quantization_config", None)
        skeleton = source.skeleton(config)
        tensors: dict[str, Tensor] = {}
        for file in source.weight_files():
            # Mapped pages would stay resident beside the copies of the codes.
            tensors |= read_tensors(file, mapped=False)
        stored = _replace_by_stand_ins(tensors, skeleton, dtype, recipe)
        model = source.model(skeleton, tensors, dtype=dtype)
        _install(model, stored, recipe)
        if model.can_generate() and source.file("generation_config.json"):
            with contextlib.suppress(OSError):  # transformers does without a damaged one too
                model.generation_config = GenerationConfig.from_pretrained(source.name)
    model.name_or_path = model.config.name_or_path = source.name
    model.config.quantization_config = settings
    if stored_config.LOADER_KEY in settings:
        keep_own_names(model)
    refuse_edits(model)
    return model.to(device)


def _replace_by_stand_ins(
    tensors: dict[str, Tensor], skeleton: nn.Module, dtype: torch.dtype, recipe: Recipe
) -> dict[int, _Stored]:
    """Return the quantized weights by the address of their stand-ins."""
    conv1d_names = (name for name, module in skeleton.named_modules() if is_conv1d(module))
    transposed = tuple({f".{name.rpartition('.')[2]}.weight" for name in conv1d_names})
    formats, stored = [recipe.format(name) for name in FORMATS], {}
    for key, format, in_layer in itertools.product(list(tensors), formats, (False, True)):
        if key not in tensors or not (entries := format.pop_entries(tensors, key, in_layer)):
            continue
        try:
            codes = stored_tensor("it", tensors[key]).clone()
            weight = format.read(codes, entries, None, "cpu")
        except (TypeError, ValueError) as error:
            if is_our_mistake(error):
                raise
            raise ValueError(f"{key}: {error}") from error
        shape = weight.shape[:: -1 if key.endswith(transposed) else 1]
        if is_swapped := tensors.pop(f"{key}.{TRANSPOSED}", None) is not None:
            shape = swapped(shape)
        # NaN equals nothing, so transformers ties no two that the checkpoint keeps apart.
        tensors[key] = torch.full((), torch.nan, dtype=dtype).expand(shape)
        stored[tensors[key].data_ptr()] = _Stored(weight, codes.dtype, is_swapped)
    for key, tensor in tensors.items():
        if tensor.dtype in (torch.int8, torch.uint8) and tensor.dim() > 1 and "weight" in key:
            raise ValueError(f"{key} holds codes, but the checkpoint lacks their scales")
    return stored


def _install(model: nn.Module, stored: dict[int, _Stored], recipe: Recipe) -> None:
    holders = collections.defaultdict(list)
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            if parameter.data_ptr() in stored and (kind := kind_of(module, attribute)):
                target = Target(name_of(name, attribute), module, attribute, kind, recipe.quant)
                holders[parameter.data_ptr()].append(target)
    placed = {id(target.weight) for group in holders.values() for target in group}
    # A stand-in that is in no layer was left out with its part, unless its NaN turns up elsewhere.
    if len(holders) < len(stored):
        for name, parameter in model.named_parameters():
            if id(parameter) not in placed and parameter.isnan().any():
                raise ValueError(
                    f"{name} is quantized, but {type(model).__name__} has no such layer"
                )
    replacer = LayerReplacer(model)
    for address, group in holders.items():
        weight, storage, transposed = stored[address]
        if group[0].kind == "experts" and (first := weight.format.select(weight, 0)):
            first.format.check(first)
        replacer.install(group, weight, recipe, storage, transposed)
