"""Loading a transformers model from the Hugging Face Hub or a folder."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from nybble.errors import ModelError
from nybble.formats.scales import FLOAT_DTYPES, check_float
from nybble.models.annotations import Model, Tokenizer
from nybble.models.hub import classes
from nybble.models.hub.adapters import Adapter, is_adapter
from nybble.models.hub.prequantized import load_prequantized
from nybble.models.hub.sources import (
    LOG,
    Source,
    explained,
    is_path,
    quantization_of,
    require_transformers,
)
from nybble.models.hub.stored_config import MERGED_MARK
from nybble.models.hub.streaming import load_and_quantize, load_deferred, quantize_deferred
from nybble.models.quantize.plan import Plan
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import QuantizationReport


class LoadedModel(NamedTuple):
    """What `load_model` returns."""

    model: Model
    tokenizer: Tokenizer | None  # None for a model of images or sound that has none
    report: QuantizationReport | None  # None if nothing was quantized while loading


def parse_device(name: str | torch.device | None) -> torch.device:
    """Return the device called `name`; by default the accelerator, if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ModelError(f"unknown device {name!r}; try cpu, cuda or cuda:1") from error
    is_present = device.type == "cpu" or (
        accelerator is not None
        and device.type == accelerator.type
        and (device.index or 0) < torch.accelerator.device_count()
    )
    if not is_present:
        raise ModelError(f"device {name!r} is not available on this machine")
    return device


def load_model(
    name: str | os.PathLike[str],
    quant: str | None = "auto",
    device: str | torch.device | None = None,
    quiet: bool = False,
    *,
    embeddings: str | None = None,
    trust_remote_code: bool = False,
    drop_unused: bool = False,
    model_class: type | None = None,
    num_labels: int | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    experts: str | bool | None = None,
) -> LoadedModel:
    """Load a transformers model of any kind, quantized or not, and its tokenizer.

    Args:
        name: a Hugging Face Hub name, a folder or a GGUF file. It may be quantized by nybble,
            bitsandbytes or another tool, and then stays packed. A peft adapter is loaded onto the
            model that it names.
        quant: a format, to quantize an unquantized model by absmax, each weight as it is read.
            None loads any model as it is stored. "auto" is "nf4", but None for a quantized or a
            merged model, and for an adapter the format that it was trained on.
        device: by default the accelerator, if there is one.
        quiet: turn off transformers' advice, its progress bars unless they go to a terminal, and
            the notice that the model was quantized.
        embeddings: with `quant`, a format for the embeddings and the output head.
        trust_remote_code: run code that comes with the model.
        drop_unused: leave out stored tensors that the model has no place for, instead of raising.
        model_class: the class for another task, such as `AutoModelForSequenceClassification`.
        num_labels: for the new head of `model_class`.
        dtype: of what is not quantized. "auto" is the one in the model's config. By default it is
            float32 on the CPU and 16 bits elsewhere.
        experts: with `quant`, a format for the fused experts of a mixture, or True for `quant`.
    """
    if dtype not in (None, "auto"):
        check_float("dtype", dtype)
    place = parse_device(device)
    require_transformers(quiet)
    source = Source(os.fspath(name), trust_remote_code, drop_unused, model_class, num_labels)
    source = dataclasses.replace(source, dtype=dtype)
    loaded, notices = load(source, quant, place, embeddings, experts=experts)
    for notice in () if quiet else notices:
        LOG.warning(f"nybble: {notice}")
    return loaded


def load(
    source: Source,
    quant: str | None,
    device: torch.device,
    embeddings: str | None = None,
    causal: bool = False,
    adapter_name: str | None = None,
    experts: str | bool | None = None,
) -> tuple[LoadedModel, list[str]]:
    """Also returns what the user should be told. `causal` refuses any other kind of model.

    With `adapter_name`, `source` is that adapter's base.
    """
    if quant is None and (embeddings is not None or experts):
        kind = "experts" if experts else "embeddings"
        raise ModelError(f"the {kind} are quantized only along with the other layers")
    recipe = None
    if quant is not None:
        chosen = "nf4" if quant == "auto" else quant
        recipe = Recipe(chosen, "absmax", embeddings=embeddings, head=embeddings, experts=experts)
    is_unasked = quant == "auto" and embeddings is None and not experts
    if adapter_name or ((source.is_folder or not is_path(source.name)) and is_adapter(source)):
        adapter = Adapter(adapter_name or source.name, source.trust_remote_code)
        base = source if adapter_name else dataclasses.replace(source, name=adapter.base_name())
        loaded, notice = load_adapted(adapter, base, "auto" if is_unasked else recipe, device)
        if causal and not classes.is_causal(loaded.model):
            raise ModelError(f"{source.name} is not an adapter for a causal language model")
        return loaded, [notice]

    config = source.config()
    is_merged = getattr(config, MERGED_MARK, False)
    if is_unasked and (quantization_of(config) or is_merged):
        recipe = None
    loaded = _load_stored(source.as_causal() if causal else source, recipe, device)
    if recipe is None:
        return loaded, []
    notice = f"quantized {source.name} to {recipe.quant} by absmax while loading it"
    risk = ", which may undo its fine-tune" if is_merged else ""
    notes = loaded.report.notes if loaded.report else ()
    return loaded, [f"{notice}{risk}; --quant none (quant=None) keeps it as stored", *notes]


def load_adapted(
    adapter: Adapter,
    base: Source,
    recipe: Recipe | Literal["auto"] | None,
    device: torch.device,
    scratch: Path | None = None,
) -> tuple[LoadedModel, str]:
    """Return the base with the adapter on it, and a line that says which base that is.

    With `scratch`, an unquantized base is loaded by `load_deferred`.
    """
    reason, is_quantized = "as asked", bool(quantization_of(base.config()))
    if recipe == "auto":
        recipe, reason = (None, "which is quantized") if is_quantized else adapter.base_recipe()
        if recipe is None and reason.startswith("by assumption"):
            reason += "; after QLoRA, give its format as --base-quant (to generate, --quant)"
    base = adapter.base_source(base)
    scratch = None if adapter.rewrites_base() else scratch
    model, tokenizer, report = _load_stored(base, recipe, device, adapter.whole_modules(), scratch)
    form = "as stored" if recipe is None else f"quantized to {recipe.quant}"
    notice = f"base model: {base.name} ({type(model).__name__}) {form}, {reason}"
    adapted: Any = adapter.applied_to(model)
    return LoadedModel(adapted, adapter.tokenizer() or tokenizer, report), notice


def _load_stored(
    source: Source,
    recipe: Recipe | None,
    device: torch.device,
    skip: Iterable[str] = (),
    scratch: Path | None = None,
) -> LoadedModel:
    config = source.config() if recipe is None else source.unquantized_config()
    dtype, report = config.dtype if source.dtype == "auto" else source.dtype, None
    dtype = dtype if dtype in FLOAT_DTYPES else _dtype_for(device)
    if quantization_of(config):
        model = load_prequantized(source, config, device, dtype)
        return LoadedModel(model, source.tokenizer_for(model), None)
    skeleton = source.skeleton(config)
    tokenizer = source.tokenizer_for(skeleton)
    if source.model_class is not None and (recipe or scratch):  # a new head is there to be trained
        stored = dataclasses.replace(source, model_class=None).skeleton(config)
        skip = [*skip, *classes.new_modules(skeleton, stored, source.num_labels is not None)]
    if scratch is not None:
        with explained(f"{'quantize' if recipe else 'load'} {source.name}"):
            model = load_deferred(source, skeleton, device, dtype, skip, scratch)
            report = quantize_deferred(model, skip, Plan(recipe)) if recipe else None
    elif recipe is None:
        model = source.model(skeleton, dtype=dtype, device_map={"": device})
    else:
        model, report = load_and_quantize(source, skeleton, Plan(recipe), device, dtype, skip)
    return LoadedModel(model, tokenizer, report)


def _dtype_for(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32  # most CPUs multiply 16-bit floats several times more slowly
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def register_readers() -> None:
    """Let transformers' `from_pretrained` open other tools' quantized checkpoints with nybble.

    That is GPTQ, AWQ, compressed-tensors, FP8, MXFP4 and GGUF, whose weights then stay packed.
    """
    require_transformers()
    from nybble.models.readers.registry import register  # which needs transformers

    register()
