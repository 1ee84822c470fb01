"""Loading a folder whose weights are quantized, without the tool that made it.

transformers gets a stand-in of one element for each quantized weight. It renames, ties and places
those as it would the real ones, and the codes then go wherever their stand-in went.
"""

import collections
import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble.errors import is_our_mistake
from nybble.formats.untrusted import stored_tensor
from nybble.formats.weight import FORMATS, PackedWeight
from nybble.formats.weights import Grouped
from nybble.internals.transformers import has_experts_interface, keep_own_names
from nybble.models.annotations import Config, Model
from nybble.models.experts.stack import TRANSPOSED, swapped
from nybble.models.hub import stored_config
from nybble.models.hub.sources import LOG, Source, quantization_of, read_tensors
from nybble.models.quantize.edits import refuse_edits
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.replacement import LayerReplacer
from nybble.models.quantize.selection import Target, is_conv1d, kind_of, name_of
from nybble.models.readers import containers
from nybble.models.readers.gguf.file import contents_of
from nybble.models.readers.gguf.source import METHOD as GGUF
from nybble.models.readers.gguf.source import GgufSource
from nybble.models.readers.gguf.weights import read as read_gguf


class _Stored(NamedTuple):
    key: str
    weight: PackedWeight
    shape: Sequence[int]  # of its stand-in
    storage: torch.dtype  # of the codes in the checkpoint
    transposed: bool  # a stack of experts


def load_prequantized(
    source: Source, config: Config, device: torch.device, dtype: torch.dtype
) -> Model:
    from transformers import GenerationConfig

    settings: Any = quantization_of(config)
    with source.reading():
        if _is_foreign(settings) and not isinstance(source, GgufSource):
            containers.check_settings(settings)
        _forget_settings(config)
        skeleton = source.skeleton(config)
        checkpoint = Checkpoint(settings, source.weight_files(), skeleton, dtype)
        model = source.model(skeleton, checkpoint.tensors, dtype=dtype)
        checkpoint.install(model)
        if model.can_generate() and source.file("generation_config.json"):
            with contextlib.suppress(OSError):  # transformers does without a damaged one too
                model.generation_config = GenerationConfig.from_pretrained(source.name)
    model.name_or_path = model.config.name_or_path = source.name
    return model.to(device)


def _is_foreign(settings: dict[str, Any]) -> bool:
    return stored_config.stored_recipe(settings) is None


def _forget_settings(config: Config) -> None:
    for holder in config, config.get_text_config(decoder=True):
        vars(holder).pop("quantization_config", None)


class Checkpoint:
    """The `tensors` for transformers to load, and the packed weights that some stand in for."""

    def __init__(
        self, settings: dict[str, Any], files: list[Path], skeleton: Model, dtype: torch.dtype
    ) -> None:
        self._settings, self._recipe = settings, stored_config.stored_recipe(settings) or Recipe()
        self.tensors: dict[str, Tensor] = {}
        self._storages: dict[str, torch.dtype] = {}
        if settings.get("quant_method") == GGUF:
            contents = contents_of(files[0], settings.get("expands", False))
            weights, self.tensors = read_gguf(contents, skeleton.config)
        else:
            for file in files:
                # Mapped pages would stay resident beside the copies of the codes.
                self.tensors |= read_tensors(file, mapped=False)
            if _is_foreign(settings):
                weights = containers.take_weights(settings, self.tensors, skeleton)
            else:
                self._storages = {key: tensor.dtype for key, tensor in self.tensors.items()}
                weights = _take_own_weights(self.tensors, self._recipe)
        for key, tensor in self.tensors.items():
            is_codes = tensor.itemsize == 1 and tensor.dtype != torch.bool
            if is_codes and tensor.dim() > 1 and "weight" in key:
                raise ValueError(f"{key} holds codes, but the checkpoint lacks their scales")
        self._stored = self._add_stand_ins(weights, skeleton, dtype)

    def _add_stand_ins(
        self, weights: dict[str, PackedWeight], skeleton: nn.Module, dtype: torch.dtype
    ) -> dict[int, _Stored]:
        """Return the quantized weights by the address of their stand-ins."""
        modules, stored = dict(skeleton.named_modules()), {}
        conv1d_names = (name for name, module in modules.items() if is_conv1d(module))
        conv1d_keys = tuple({f".{name.rpartition('.')[2]}.weight" for name in conv1d_names})
        # Other tools' stacks always have a row for each output.
        swaps_stacks = _is_foreign(self._settings) and any(
            has_experts_interface(module) and module.is_transposed for module in modules.values()
        )
        for key, weight in weights.items():
            shape = weight.shape[:: -1 if key.endswith(conv1d_keys) else 1]
            is_marked = self.tensors.pop(f"{key}.{TRANSPOSED}", None) is not None
            if is_swapped := is_marked or (swaps_stacks and len(shape) == 3):
                shape = swapped(shape)
            # NaN equals nothing, so transformers ties no two that the checkpoint keeps apart.
            self.tensors[key] = stand_in = torch.full((), torch.nan, dtype=dtype).expand(shape)
            storage = self._storages.get(key, torch.uint8)
            stored[stand_in.data_ptr()] = _Stored(key, weight, shape, storage, is_swapped)
        return stored

    def install(self, model: Model) -> None:
        """Put the packed weights into the model that has loaded `tensors`."""
        _install(model, self._stored, self._recipe)
        _forget_settings(model.config)
        settings = self._settings
        if _is_foreign(settings):
            if containers.quantizes_activations(settings):
                LOG.warning("nybble: this checkpoint also quantizes activations; they stay floats")
            if not self._stored:
                return
            settings = stored_config.repacked_settings(settings["quant_method"])
        model.config.quantization_config = settings
        if stored_config.LOADER_KEY in settings:
            keep_own_names(model)
        refuse_edits(model)


def _take_own_weights(tensors: dict[str, Tensor], recipe: Recipe) -> dict[str, PackedWeight]:
    formats, weights = [*(recipe.format(name) for name in FORMATS), Grouped()], {}
    for key, format, in_layer in itertools.product(list(tensors), formats, (False, True)):
        if key not in tensors or not (entries := format.pop_entries(tensors, key, in_layer)):
            continue
        try:
            codes = stored_tensor("it", tensors.pop(key)).clone()
            weights[key] = format.read(codes, entries, None, "cpu")
        except (TypeError, ValueError) as error:
            if is_our_mistake(error):
                raise
            raise ValueError(f"{key}: {error}") from error
    return weights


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
        key, weight, shape, storage, transposed = stored[address]
        if group[0].weight.shape != tuple(shape):
            raise ValueError(f"{key} is quantized, and transformers would have to rearrange it")
        if group[0].kind == "experts" and (first := weight.format.select(weight, 0)):
            first.format.check(first)
        replacer.install(group, weight, recipe, storage, transposed)
