"""Loading a folder whose weights are quantized, without bitsandbytes.

transformers gets a stand-in of one element for each quantized weight. It renames, ties and places
those as it would the real ones, and the codes then go wherever their stand-in went.
"""

import collections
import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble.errors import ModelError
from nybble.formats.scales import check_sized
from nybble.formats.untrusted import stored_number, stored_tensor
from nybble.models.hub import stored_config
from nybble.models.hub.sources import Source, quantization_of
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.replacement import LayerReplacer, shape_of
from nybble.models.quantize.selection import Target, is_conv1d, kind_of, name_of
from nybble.nn import checkpoint4bit
from nybble.nn.int8params import Int8Params
from nybble.nn.params4bit import Params4bit


class _Stored(NamedTuple):
    key: str
    weight: nn.Parameter


def load_prequantized(source: Source, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import GenerationConfig
    from transformers.modeling_utils import load_state_dict

    settings: Any = quantization_of(config)
    with source.reading():
        if (recipe := stored_config.stored_recipe(settings)) is None:
            raise ModelError(
                f"{source.name} is quantized already, by {settings.get('quant_method')}, "
                "whose format nybble does not read"
            )
        for holder in config, config.get_text_config(decoder=True):
            vars(holder).pop("quantization_config", None)
        skeleton: Any = source.skeleton(config)
        tensors: dict[str, Tensor] = {}
        for file in source.weight_files():
            tensors |= load_state_dict(str(file))
        stored = _replace_by_stand_ins(tensors, skeleton, dtype)
        model, info = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to report them better
        )
        source.check_loaded(info)
        _install(model, stored, recipe)
        if source.file("generation_config.json"):
            with contextlib.suppress(OSError):  # transformers does without a damaged one too
                model.generation_config = GenerationConfig.from_pretrained(source.name)
    model.name_or_path = model.config.name_or_path = source.name
    model.config.quantization_config = settings
    if stored_config.LOADER_KEY in settings:
        stored_config.keep_own_names(model)
    return model.to(device).eval()


def _replace_by_stand_ins(
    tensors: dict[str, Tensor], skeleton: nn.Module, dtype: torch.dtype
) -> dict[int, _Stored]:
    """Return the quantized weights by the address of their stand-ins."""
    conv1d_names = (name for name, module in skeleton.named_modules() if is_conv1d(module))
    transposed = tuple({f".{name.rpartition('.')[2]}.weight" for name in conv1d_names})
    entries_of: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for key in list(tensors):
        owner = key.rpartition(".")[0].removesuffix(".quant_state")
        if owner not in tensors and key.endswith((".SCB", ".weight_format")):
            owner += ".weight"  # an int8 layer keeps these beside its weight
        if owner in tensors:
            entries_of[owner][key] = tensors.pop(key)
    stored = {}
    for key, entries in entries_of.items():
        try:
            weight = _read_weight(key, stored_tensor("it", tensors[key]).clone(), entries)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{key}: {error}") from error
        shape = shape_of(weight)[:: -1 if key.endswith(transposed) else 1]
        # NaN equals nothing, so transformers ties no two that the checkpoint keeps apart.
        tensors[key] = torch.full((), torch.nan, dtype=dtype).expand(shape)
        stored[tensors[key].data_ptr()] = _Stored(key, weight)
    for key, tensor in tensors.items():
        if tensor.dtype in (torch.int8, torch.uint8) and tensor.dim() > 1 and "weight" in key:
            raise ValueError(f"{key} holds codes, but the checkpoint lacks their scales")
    return stored


def _read_weight(key: str, codes: Tensor, entries: dict[str, Tensor]) -> nn.Parameter:
    if state := checkpoint4bit.pop_entries(entries, key):
        state = {name: stored_tensor(name, tensor).clone() for name, tensor in state.items()}
        return Params4bit.from_prequantized(codes, state, device="cpu")
    by_name = {name.rpartition(".")[2]: tensor for name, tensor in entries.items()}
    if "SCB" not in by_name or codes.dtype != torch.int8:
        raise ValueError("the checkpoint lacks its codes or their scales")
    if stored_number("weight_format", by_name.get("weight_format", 0)) != 0:
        raise ValueError("it is in a tiled layout; load it with `Linear8bitLt.load_state_dict`")
    scales = stored_tensor("SCB", by_name["SCB"])
    return Int8Params(codes, SCB=scales.to(torch.float32, copy=True).reshape(-1))


def _install(model: nn.Module, stored: dict[int, _Stored], recipe: Recipe) -> None:
    holders = collections.defaultdict(list)
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            if parameter.data_ptr() in stored and (kind := kind_of(module, attribute)):
                target = Target(name_of(name, attribute), module, attribute, kind, recipe.quant)
                holders[parameter.data_ptr()].append(target)
    replacer = LayerReplacer(model)
    for address, (key, weight) in stored.items():
        if not (group := holders[address]):
            raise ValueError(f"the quantized {key} fits no layer of {type(model).__name__}")
        if isinstance(weight, Int8Params):
            rows = weight.shape[:-1].numel() if group[0].kind == "experts" else len(weight)
            check_sized(f"the SCB of {key}", weight.SCB, torch.float32, rows, "one for each row")
        replacer.install(group, weight, recipe)
