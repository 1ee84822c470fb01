"""Loading a causal language model from the Hugging Face Hub or a folder."""

import os
from typing import NamedTuple

import torch

from nybble.errors import ModelError
from nybble.models.annotations import Model, Tokenizer
from nybble.models.hub.prequantized import load_prequantized
from nybble.models.hub.sources import Source, quantization_of, require_transformers
from nybble.models.hub.streaming import load_and_quantize
from nybble.models.quantize.plan import Plan
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import QuantizationReport


class LoadedModel(NamedTuple):
    """What `load_model` returns."""

    model: Model
    tokenizer: Tokenizer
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
) -> LoadedModel:
    """Load a causal language model, quantized or not, and its tokenizer.

    What is not quantized is float32 on the CPU and 16 bits elsewhere.

    Args:
        name: a Hugging Face Hub name or a folder. It may be in bitsandbytes' format or nybble's.
        quant: "nf4", "fp4" or "int8" quantizes an unquantized model by absmax, each weight as it
            is read. None loads any model as it is stored. "auto" is "nf4" unless it is quantized.
        device: by default the accelerator, if there is one.
        quiet: turn off transformers' advice, and its progress bars unless they go to a terminal.
        embeddings: with `quant`, a format for the embeddings and the output head.
        trust_remote_code: run code that comes with the model.
    """
    place = parse_device(device)
    require_transformers(quiet)
    source, dtype = Source(os.fspath(name), trust_remote_code), _dtype_for(place)
    if quant is None and embeddings is not None:
        raise ModelError("the embeddings are quantized only along with the other layers")
    may_be_quantized = quant in (None, "auto") and embeddings is None
    config = source.config() if may_be_quantized else source.unquantized_config()
    if quantization_of(config):
        model = load_prequantized(source, config, place, dtype)
        return LoadedModel(model, source.tokenizer(), None)
    skeleton, tokenizer = source.skeleton(config), source.tokenizer()
    if quant is None:
        return LoadedModel(
            source.model(skeleton, dtype=dtype, device_map={"": place}), tokenizer, None
        )
    quant = "nf4" if quant == "auto" else quant
    plan = Plan(Recipe(quant, "absmax", embeddings=embeddings, head=embeddings))
    model, report = load_and_quantize(source, skeleton, plan, place, dtype)
    return LoadedModel(model, tokenizer, report)


def _dtype_for(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32  # most CPUs multiply 16-bit floats several times more slowly
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16
