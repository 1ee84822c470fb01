"""Choosing the reader for a `quantization_config`, and what is done after any of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nybble.formats.untrusted import brief
from nybble.formats.weight import PackedWeight
from nybble.models.quantize.selection import float_expert_bytes
from nybble.models.readers import awq, compressed_tensors, fp8, gptq, mxfp4
from nybble.models.readers.experts import stack_experts
from nybble.models.readers.stored import Settings, Tensors

READERS: dict[str, Any] = {
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "fbgemm_fp8": fp8,
    "mxfp4": mxfp4,
}
# These are for rounding activations and the cache, which stay in floats here.
_FOR_ACTIVATIONS = {
    f"{kind}_{part}"
    for kind in ("input", "output", "activation", "q", "k", "v", "kv")
    for part in ("scale", "zero_point", "global_scale", "scale_ub")
}
_BESIDE_CODES = ".qzeros", ".g_idx", ".weight_packed", "_scale_inv", "_proj_scales"


def check_settings(settings: Settings) -> None:
    """Raise a ValueError that says why nybble cannot read such a checkpoint."""
    method = settings.get("quant_method")
    if not isinstance(method, str) or method not in READERS:
        raise ValueError(
            f"it is quantized already, by {brief(method)}, whose format nybble does not read"
        )
    with _malformed_settings():
        READERS[method].check(settings)


@contextlib.contextmanager
def _malformed_settings() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its quantization_config is malformed ({error})") from error


def quantizes_activations(settings: Settings) -> bool:
    groups = (settings.get("config_groups") or {}).values()
    return bool(
        settings.get("activation_scheme")
        or settings.get("quant_method") == "fbgemm_fp8"
        or settings.get("kv_cache_scheme")
        or any(group.get("input_activations") for group in groups)
    )


def take_weights(settings: Settings, tensors: Tensors, model: nn.Module) -> dict[str, PackedWeight]:
    """Take the quantized weights out of `tensors`, which then holds only what `model` needs."""
    weights = dict(READERS[settings["quant_method"]].read(settings, tensors))
    own = {name.rpartition(".")[2] for name in model.state_dict()}
    for key in list(tensors):
        if key.endswith(_BESIDE_CODES):
            raise ValueError(f"the checkpoint has {key}, but lacks the rest of that weight")
        if key.rpartition(".")[2] in _FOR_ACTIVATIONS - own:
            del tensors[key]
    _drop_needless_biases(weights, tensors, model)
    if float_expert_bytes(model):
        stack_experts(weights)
    return weights


def _drop_needless_biases(
    weights: dict[str, PackedWeight], tensors: Tensors, model: nn.Module
) -> None:
    """AutoGPTQ gives zeros to the layers that have no bias."""
    biased = {name.split(".")[-2] for name in model.state_dict() if name.endswith(".bias")}
    for layer in (key.removesuffix(".weight") for key in weights):
        bias = tensors.get(f"{layer}.bias", torch.ones(1))
        if layer.rpartition(".")[2] not in biased and not bias.any():
            del tensors[f"{layer}.bias"]
