"""Quantizing inside transformers' `from_pretrained`, each weight as it arrives."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble.errors import ModelError
from nybble.internals.transformers import (
    forget_quantization,
    keep_own_names,
    mark_as_loaded,
    tied_names,
)
from nybble.models.annotations import Model
from nybble.models.hub import stored_config
from nybble.models.hub.sources import shape_mismatch
from nybble.models.quantize.dequantize import dequantize_model
from nybble.models.quantize.methods import by_absmax
from nybble.models.quantize.model import describe_quantized
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.replacement import LayerReplacer
from nybble.models.quantize.selection import Target, is_conv1d, select_weights

_METHOD = "nybble"


@register_quantization_config(_METHOD)
class NybbleConfig(QuantizationConfigMixin):
    """A `quantization_config` for `from_pretrained`, which then quantizes by absmax.

    It takes the arguments of `quantize_model`, but for the method and its calibration.
    """

    def __init__(self, quant: str = "nf4", skip: Iterable[str] = (), **options: Any) -> None:
        options.pop("quant_method", None)  # which `from_dict` hands back
        self.quant_method, self.quant = _METHOD, quant  # type: ignore[assignment]
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        for name, value in options.items():  # transformers shows a config as JSON
            is_dtype = isinstance(value, torch.dtype)
            setattr(self, name, str(value).removeprefix("torch.") if is_dtype else value)
        self.recipe()

    def recipe(self) -> Recipe:
        options = {key: x for key, x in vars(self).items() if key not in ("quant_method", "skip")}
        for name in ("compute_dtype", "quant_storage"):
            if isinstance(dtype := options.get(name), str):
                options[name] = getattr(torch, dtype, dtype)
        return Recipe(**options, method="absmax")


class _Packer:
    """Puts packed weights into a model, as one of transformers' conversions."""

    def __init__(self, model: Model, targets: Iterable[Target], recipe: Recipe) -> None:
        self._recipe, self._replacer = recipe, LayerReplacer(model)
        places = {module: name for name, module in model.named_modules()}
        groups: dict[int, list[Target]] = {}  # of those that share a parameter
        self.waiting: dict[str, list[Target]] = {}
        for target in targets:
            (group := groups.setdefault(id(target.weight), [])).append(target)
            self.waiting[f"{places[target.module]}.{target.attribute}"] = group
        self.names, self._sums = set(self.waiting), dict[str, Tensor]()
        self.others: Any = None  # what converts the weights that are not among those

    def convert(self, found: dict[str, Any], model: Model, missing_keys: Any, **rest: Any) -> Any:
        others = {name: values for name, values in found.items() if name not in self.names}
        for name in found.keys() & self.names:
            values = found[name][0] if isinstance(found[name], list) else found[name]
            if name in self._sums:  # a tied weight that is stored twice
                if not torch.equal(self._sums[name], values.sum(0)):
                    raise ModelError(f"{name} is tied to a weight that is stored with other values")
                continue
            names = self.pack(name, values)
            self._sums |= dict.fromkeys(names, values.sum(0)) if names[1:] else {}
            for done in names:
                missing_keys.discard(done)
                mark_as_loaded(model.get_submodule(done.rpartition(".")[0]))
        if not others or self.others is None:
            return others
        return self.others.convert(others, model=model, missing_keys=missing_keys, **rest)

    def pack(self, name: str, values: Tensor) -> list[str]:
        """Return the names of all that hold this weight."""
        first, *_ = group = self.waiting[name]
        if values.shape != first.weight.shape:
            raise ModelError(shape_mismatch(name, values.shape, first.weight.shape))
        values = values.T if is_conv1d(first.module) else first.oriented(values)
        weight = by_absmax(values, first, self._recipe)
        self._replacer.install(group, weight, self._recipe, transposed=first.is_transposed)
        names = [key for key, other in self.waiting.items() if other is group]
        for key in names:
            del self.waiting[key]
        return names

    def finish(self) -> None:
        """transformers converts nothing in a checkpoint that is quantized in part."""
        for name, (first, *_) in list(self.waiting.items()):
            if name in self.waiting and first.kind == "experts":
                self.pack(name, first.weight.detach())


def refuse_offloading(device_map: Any) -> None:
    places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ModelError("nybble cannot offload packed weights; choose a device_map that does not")


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: NybbleConfig
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ModelError("this folder is quantized already; open it with nybble.load_model")
        refuse_offloading(device_map)

    def _process_model_before_weight_loading(self, model: Model, **kwargs: Any) -> None:
        self._recipe, skip = self.quantization_config.recipe(), self.quantization_config.skip
        for follower, source in tied_names(model).items():  # transformers ties them only later
            owner, _, name = follower.rpartition(".")
            setattr(model.get_submodule(owner), name, model.get_parameter_or_buffer(source))
        targets = select_weights(model, skip, self._recipe).targets
        self._packer = _Packer(model, targets.values(), self._recipe)

    def param_needs_quantization(self, model: Model, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._packer.names

    @functools.cached_property
    def quantized_element_size(self) -> float:
        sample = self._recipe.format().quantize(torch.ones(256, 1024, device="cpu"))
        return sum(tensor.nbytes for tensor in sample.tensors) / (256 * 1024)

    def get_quantize_ops(self) -> Any:
        return self._packer

    def _process_model_after_weight_loading(self, model: Model, **kwargs: Any) -> None:
        """From here on, the model is like one from `quantize_model`. A new head stays in floats."""
        forget_quantization(model)
        describe_quantized(model, self._recipe, bool(self.quantization_config.skip))


class _ConfigWithExperts(BitsAndBytesConfig):
    """Programs read it as before. Once saved, it must not promise that bitsandbytes can load it."""

    def to_dict(self) -> dict[str, Any]:
        return stored_config.own_settings(_recipe_of(self))

    to_diff_dict = to_dict


def _recipe_of(config: Any) -> Recipe:
    recipe: Any = stored_config.stored_recipe(vars(config))
    nests = config.bnb_4bit_use_double_quant
    return dataclasses.replace(recipe, method="absmax", experts=True, compress_statistics=nests)


class _WithExperts(HfQuantizer):
    """Goes before transformers' quantizer for bitsandbytes, which leaves fused experts alone."""

    packer: _Packer

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        super().validate_environment(*args, device_map=device_map, **kwargs)
        refuse_offloading(device_map)

    def param_needs_quantization(self, model: Model, param_name: str, **kwargs: Any) -> bool:
        if param_name.rpartition(".")[0] in {name.rpartition(".")[0] for name in self.packer.names}:
            return param_name in self.packer.names
        return super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> Any:
        self.packer.others = super().get_quantize_ops()
        return self.packer

    def _process_model_after_weight_loading(self, model: Model, **kwargs: Any) -> Any:
        self.packer.finish()
        config = model.config.quantization_config = _ConfigWithExperts()
        vars(config).update(vars(self.quantization_config))
        keep_own_names(model)
        # The model keeps its quantizer, and a class that was made up cannot be pickled.
        self.__class__ = type(self).__bases__[1]
        del self.packer
        vars(self)["_dequantize"] = functools.partial(_dequantize_with_experts, self)
        return self._process_model_after_weight_loading(model, **kwargs)


def _dequantize_with_experts(quantizer: Any, model: Model, dtype: torch.dtype) -> Model:
    model = type(quantizer)._dequantize(quantizer, model, dtype=dtype)
    dequantize_model(model, dtype)
    return model


@functools.cache
def _with_experts(quantizer: type) -> type:
    return type(quantizer.__name__, (_WithExperts, quantizer), {})


def experts_of(model: Model, quantizer: Any) -> list[Target]:
    """Return the experts that `quantizer`, for bitsandbytes, would have packed if it could."""
    skipped = quantizer.quantization_config.llm_int8_skip_modules
    targets = select_weights(model, None, _recipe_of(quantizer.quantization_config)).targets
    experts = [target for target in targets.values() if target.kind == "experts"]
    if quantizer.pre_quantized:  # its list says what it holds in floats, not what a user wishes
        return experts
    return [x for x in experts if should_convert_module(x.name.rpartition(".")[0], skipped)]


def pack_experts_too(model: Model, quantizer: Any, experts: list[Target]) -> None:
    recipe = _recipe_of(quantizer.quantization_config)
    quantizer.packer = _Packer(model, experts, recipe)
    quantizer.__class__ = _with_experts(quantizer.__class__)
