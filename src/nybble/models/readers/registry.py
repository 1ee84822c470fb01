"""Letting transformers' `from_pretrained` open other tools' checkpoints with nybble's layers."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble.errors import ModelError
from nybble.internals.transformers import (
    around_stored_quantization,
    before_gguf_header,
    block_names,
    forget_quantization,
    supply_state_dicts,
)
from nybble.models.annotations import Config, Model
from nybble.models.hub import files
from nybble.models.hub.prequantized import Checkpoint
from nybble.models.hub.quantizer import refuse_offloading
from nybble.models.hub.sources import explained
from nybble.models.readers import containers
from nybble.models.readers.gguf.config import settings_of
from nybble.models.readers.gguf.file import contents_of, table_of
from nybble.models.readers.gguf.source import METHOD as GGUF

_METHOD = "nybble-reader"


@functools.cache
def register() -> None:
    if not supply_state_dicts(_Reader):
        return
    register_quantizer(_METHOD)(_Reader)
    around_stored_quantization(_choose_config)
    before_gguf_header(_refuse_damage)
    AUTO_QUANTIZER_MAPPING[GGUF] = functools.partial(_for_gguf, AUTO_QUANTIZER_MAPPING.get(GGUF))  # type: ignore[assignment]


class _Published(QuantizationConfigMixin):
    def __init__(self, settings: dict[str, Any]) -> None:
        self.quant_method, self.settings = _METHOD, settings  # type: ignore[assignment]


def _choose_config(merge: Callable[..., Any], stored: Any, given: Any) -> Any:
    """What nybble does not read, or is asked for in floats, is left to transformers."""
    is_known = isinstance(stored, dict) and stored.get("quant_method") in [*containers.READERS]
    if is_known and not _asks_for_floats(given):
        try:
            containers.check_settings(stored)
            return _Published(stored)
        except ValueError as error:
            _warn(error)
    return merge(stored, given)


def _warn(cause: ValueError) -> None:
    warnings.warn(f"nybble leaves this model to transformers: {cause}", stacklevel=1)


def _asks_for_floats(config: Any) -> bool:
    return getattr(config, "dequantize", False) or getattr(config, "run_compressed", 1) is False


def _refuse_damage(file: str) -> None:
    """transformers' own errors would name neither the tensor nor the cause."""
    with explained(f"load model {str(file)!r}"):
        table_of(Path(file))


def _for_gguf(original: Any, config: Any, **options: Any) -> HfQuantizer:
    theirs = original(config, **options)
    return theirs if _asks_for_floats(config) else _GgufReader(theirs)


class _Reader(HfQuantizer):
    """transformers loads the floats on the CPU. The codes then join them, and all are placed."""

    quantization_config: Any
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> None:
        refuse_offloading(device_map)
        self._device_map = device_map

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        is_stand_in = (
            isinstance(param, torch.Tensor) and param.dim() > 1 and not any(param.stride())
        )
        return None if is_stand_in else super().get_new_dtype(converter, param, dtype)

    def _settings(self) -> dict[str, Any]:
        return self.quantization_config.settings

    def _process_model_before_weight_loading(self, model: Model, **kwargs: Any) -> None:
        paths = [Path(file) for file in kwargs["checkpoint_files"] or ()]
        if not paths:
            raise ModelError("nybble reads a quantized model from its files, not from a state_dict")
        self._explained = functools.partial(
            explained,
            f"load model {model.name_or_path!r}",
            lambda: files.damage_in(paths[0].parent),
        )
        with self._explained(), torch.device("cpu"):
            self._checkpoint = Checkpoint(self._settings(), paths, model, model.dtype)

    def get_state_dict(self, *args: Any) -> dict[str, torch.Tensor]:
        return self._checkpoint.tensors

    def _process_model_after_weight_loading(self, model: Model, **kwargs: Any) -> None:
        for part in model.modules():
            if hasattr(part, "config"):
                forget_quantization(part)
        with self._explained():
            vars(self).pop("_checkpoint").install(model)
        _place(model, self._device_map)


class _GgufReader(_Reader):
    def __init__(self, theirs: HfQuantizer) -> None:
        super().__init__(theirs.quantization_config)
        self._theirs = theirs

    def _settings(self) -> dict[str, Any]:
        return {"quant_method": GGUF}

    def update_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        return dtype or torch.float32

    def update_attn_implementation(self, config: Config) -> Config:
        self._config = config
        return config

    def read_header(self, gguf_file: str) -> None:
        try:
            settings = settings_of(contents_of(Path(gguf_file)))
        except ValueError as error:
            _warn(error)
            return self._give_way(gguf_file)
        if (kind := settings.pop("model_type")) != self._config.model_type:
            raise ModelError(
                f"{gguf_file} holds a {kind} model, which transformers takes for "
                f"{self._config.model_type}; open it with nybble.load_model"
            )
        own = type(self._config)(**settings)
        for name in (*settings, "layer_types"):
            if hasattr(own, name):
                setattr(self._config, name, getattr(own, name))

    def _give_way(self, gguf_file: str) -> None:
        """Only now is the file known, and transformers holds on to this object."""
        config, device_map, theirs = self._config, self._device_map, self._theirs
        self.__class__, self.__dict__ = type(theirs), vars(theirs)  # type: ignore[assignment]
        self.update_attn_implementation(config)
        self.read_header(gguf_file)

        def finish(model: Model) -> None:
            del vars(self)["postprocess_model"]
            self.postprocess_model(model)
            _place(model, device_map)

        vars(self)["postprocess_model"] = finish

    def _process_model_after_weight_loading(self, model: Model, **kwargs: Any) -> None:
        super()._process_model_after_weight_loading(model)
        # An adapter then names the file, where a repository has many.
        name = f"{model.name_or_path}/{self.quantization_config.gguf_file}"
        model.name_or_path = model.config.name_or_path = name


def _place(model: Model, device_map: Any) -> None:
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    if isinstance(device_map, str):
        whole = {"no_split_module_classes": list(block_names(model))}
        is_low = device_map == "balanced_low_0"
        limits = get_balanced_memory(model, low_zero=is_low, **whole)
        device_map = infer_auto_device_map(
            model, None if device_map == "sequential" else limits, **whole
        )
        refuse_offloading(device_map)
    if len(places := set((device_map or {}).values())) == 1:
        model.to(places.pop())
    elif places:
        for name, place in device_map.items():  # accelerate would move the codes without scales
            model.get_submodule(name).to(place)
        dispatch_model(model, device_map, skip_keys="past_key_values")
