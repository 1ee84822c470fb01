"""Merging a peft LoRA adapter into its base model."""

import dataclasses
import inspect
import sys
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble.internals.transformers import float32_names, forget_quantization
from nybble.models.annotations import AdaptedModel, Tokenizer
from nybble.models.calibrate.batches import (
    CALIBRATION_TOKENS,
    ModelInput,
    Samples,
    make_batch,
    own_tokenizer,
)
from nybble.models.calibrate.texts import EVALUATION_TEXT
from nybble.models.hub import stored_config
from nybble.models.merge.survival import OutputProbe, Survival, projection, sketch
from nybble.models.quantize.dequantize import (
    dequantize_model,
    float_layer,
    float_weight,
    is_quantized,
)
from nybble.models.quantize.model import quantize_model, quantize_selection
from nybble.models.quantize.plan import plan_for
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import QuantizationReport
from nybble.models.quantize.selection import is_conv1d, is_linear, select_weights
from nybble.models.quantize.weights import Weights
from nybble.ops.checks import check_float

_MEASURED_TOKENS = 2048


@dataclasses.dataclass(frozen=True)
class MergeReport:
    """`survived` is the share of the adapter's effect that is kept; None if it has no effect.

    For a model that gives logits, `kl_base` and `kl_merged` are the divergences from the model
    with its adapter of the model without it and of the merged one, in nats a prediction.
    """

    layers: int
    dtype: torch.dtype
    measured_on: str
    survived: float | None
    kl_base: float | None
    kl_merged: float | None
    quantization: QuantizationReport | None

    def __str__(self) -> str:
        into = self.quantization.quant if self.quantization else str(self.dtype)
        lines = [f"merged {self.layers} layers into {into.removeprefix('torch.')}"]
        if self.quantization is not None:
            lines.append(str(self.quantization))
        if self.survived is None:
            lines.append(f"the adapter has no effect on {self.measured_on}")
            return "\n".join(lines)
        lines.append(f"{self.survived:.0%} of the adapter's effect survived, on {self.measured_on}")
        if self.kl_base is not None and self.kl_merged is not None:
            lines.append(
                f"KL from the model with its adapter: {self.kl_merged:.3g} merged, "
                f"{self.kl_base:.3g} without the adapter"
            )
            if self.kl_merged > self.kl_base:
                lines.append("rounding changed the model more than the adapter does")
        return "\n".join(lines)


class MergedModel(NamedTuple):
    """What `merge_lora` returns."""

    model: nn.Module
    report: MergeReport


@torch.inference_mode(False)
@torch.no_grad()
def merge_lora(
    model: AdaptedModel,
    quant: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    text: Samples | None = None,
    tokenizer: Tokenizer | None = None,
    **options: Any,
) -> MergedModel:
    """Merge the active adapters of a peft LoRA model, and return its base model, changed in place.

    A quantized base is decoded first: those are the weights that the adapter was trained with.

    Args:
        quant: None keeps the sum in `dtype`. "nf4", "fp4" or "int8" quantizes it.
        dtype: of the floats. By default the model's own; without `quant`, bfloat16 in place
            of float32.
        text: what to measure the adapter's effect on, in any form that `calibration` takes. By
            default a built-in text, if there is a tokenizer.
        tokenizer, options: as for `quantize_model`.
    """
    adapted = _adapted_layers(model)
    base = model.get_base_model()
    working = _float_dtype(base)
    if dtype is None:
        dtype = torch.bfloat16 if quant is None and working.itemsize > 2 else working
    check_float("dtype", dtype)
    tokenizer = own_tokenizer(base) if tokenizer is None else tokenizer
    requantize = _Requantization(base, quant, tokenizer, options)
    batch, measured_on = _measuring_batch(base, text, tokenizer, requantize.batch)
    probe = None if batch is None else OutputProbe(batch)
    tuned = untuned = None
    if probe is not None and (tuned := probe.observe(base)) is not None:
        with model.disable_adapter():
            untuned = probe.observe(base)

    sketches = {
        name: _merge_layer(layer, dtype)
        for name, layer in adapted.items()
        if is_linear(layer.base_layer) or isinstance(layer.base_layer, nn.Embedding)
    }
    dequantize_model(base, dtype)
    if stored_config.is_transformers_model(base):
        forget_quantization(base)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of merged layers and ties, both seen to
        merged = model.merge_and_unload(safe_merge=True)
    stored_config.forget_broken_ties(merged)
    _cast(merged, dtype)
    quantization = requantize(merged)

    if probe is not None and tuned is not None and untuned is not None:
        # In the precision of the other two, so that only the weights differ.
        is_narrower = dtype.itemsize < working.itemsize
        _cast(merged, working if is_narrower else dtype)
        outputs: Any = probe.observe(merged)
        _cast(merged, dtype)
        survival = probe.survival(untuned, tuned, outputs)
    else:
        survival, measured_on = _layer_survival(merged, sketches), "random inputs to each layer"
    return MergedModel(
        merged, MergeReport(len(adapted), dtype, measured_on, *survival, quantization)
    )


def _adapted_layers(model: AdaptedModel) -> dict[str, Any]:
    """Return the layers with an active adapter, having checked that they can be merged."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        raise TypeError(f"model must be a peft.PeftModel, got {type(model).__name__}")
    for config in map(model.peft_config.get, model.active_adapters):
        if not isinstance(config, peft.LoraConfig):
            raise ValueError(f"only LoRA adapters can be merged, not {config.peft_type.value}")
        if getattr(config, "alora_invocation_tokens", None):
            raise ValueError("an activated LoRA applies to some tokens only, and cannot be merged")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"cannot merge: {name} is on the meta device")
        if "lora_" in name and not parameter.isfinite().all():
            raise ValueError(f"cannot merge: {name} holds NaN or infinite values")
    layers = {
        name: module
        for name, module in model.get_base_model().named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
        and any(x in module.r for x in module.active_adapters)
    }
    if not layers:
        raise ValueError("the model has no active adapter; was it merged already?")
    if any(layer.merged or layer.disable_adapters for layer in layers.values()):
        raise ValueError("the adapter is merged or disabled; undo that first")
    return layers


class _Requantization:
    """`quantize_model`, with its arguments checked before anything is merged."""

    def __init__(
        self,
        model: nn.Module,
        quant: str | None,
        tokenizer: Tokenizer | None,
        options: dict[str, Any],
    ) -> None:
        inspect.signature(quantize_model).bind(model, **options)
        self._plan, self.batch = None, None
        if quant is None:
            if options:
                raise ValueError(f"{', '.join(options)} would have no effect without `quant`")
            return
        self._skip, self._progress = options.pop("skip", None), options.pop("progress", False)
        if self._skip is not None and not isinstance(self._skip, str):
            self._skip = list(self._skip)
        calibration = options.pop("calibration", None)
        tokens = options.pop("calibration_tokens", CALIBRATION_TOKENS)
        recipe = Recipe(quant, **options)
        select_weights(model, self._skip, recipe)
        self._plan = plan_for(model, recipe, calibration, tokenizer, tokens)
        self.batch = self._plan.batch

    def __call__(self, model: nn.Module) -> QuantizationReport | None:
        if self._plan is None:
            return None
        selection = select_weights(model, self._skip, self._plan.recipe)
        return quantize_selection(model, selection, self._plan, Weights(), self._progress)


def _measuring_batch(
    model: nn.Module,
    text: Samples | None,
    tokenizer: Tokenizer | None,
    calibration: ModelInput | None,
) -> tuple[ModelInput | None, str]:
    if text is not None:
        return make_batch(model, text, tokenizer, _MEASURED_TOKENS), "the given text"
    if tokenizer is not None:
        return make_batch(model, EVALUATION_TEXT, tokenizer, _MEASURED_TOKENS), "the built-in text"
    return calibration, "the calibration inputs"


def _float_dtype(model: nn.Module) -> torch.dtype:
    for name, parameter in model.named_parameters():
        if (
            type(parameter) is nn.Parameter
            and parameter.is_floating_point()
            and "lora_" not in name
        ):
            return parameter.dtype
    return torch.float32


def _merge_layer(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Add in float32 and round once. Returns sketches of the weight before and after."""
    import peft

    old = layer.base_layer
    values = float_weight(old, torch.float32)
    before = sketch(values)
    # A parameter of its own, so that a tied twin without the adapter stays as it is.
    if is_quantized(old):
        layer.base_layer = float_layer(old, nn.Parameter(values, False))
        layer.base_layer._forward_hooks = old._forward_hooks
        if is_linear(old):  # peft's wrappers for bitsandbytes would quantize the sum
            layer.__class__ = peft.tuners.lora.Linear
            layer.fan_in_fan_out = is_conv1d(layer.base_layer)
    else:
        old.weight = nn.Parameter(old.weight.to(torch.float32, copy=True), old.weight.requires_grad)
    layer.float().merge()
    after = sketch(float_weight(layer.base_layer, torch.float32))
    layer.base_layer.to(dtype)
    return before, after


def _layer_survival(model: nn.Module, sketches: dict[str, tuple[Tensor, Tensor]]) -> Survival:
    rows = [
        torch.stack([*pair, sketch(float_weight(model.get_submodule(name), torch.float32))])
        for name, pair in sketches.items()
    ]
    return Survival(projection(*torch.cat(rows, dim=1)) if rows else None)


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Like `Module.to`, but for what is computed rather than stored, such as rotary frequencies."""
    kept = [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set
    ]
    patterns = float32_names(model, strict=True)
    if dtype == torch.float16:
        patterns += float32_names(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if any(f".{pattern}." in f".{name}." for pattern in patterns):
            kept.append(tensor)
    kept_ids = {id(tensor) for tensor in kept}
    model._apply(lambda x: x.to(dtype) if x.is_floating_point() and id(x) not in kept_ids else x)
    if stored_config.is_transformers_model(model):
        model.config.dtype = dtype
