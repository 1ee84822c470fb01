"""GPTQ, as AutoGPTQ and GPTQModel write it.

`qweight` is int32 [in * bits / 32, out], and `qzeros` [groups, out * bits / 32]. `scales` is
[groups, out], and `g_idx` has the group of each input.
"""

import re
from typing import Any

import torch

from nybble.formats.scales import FLOAT_DTYPES, block_count
from nybble.models.readers import stored
from nybble.models.readers.stored import Settings, Tensors, Weights, take

_ONES = {4: 0x11111111, 8: 0x01010101}


def check(settings: Settings) -> None:
    _variant(settings)
    _settings_of("", settings)


def _variant(settings: Settings) -> tuple[int, int, bool]:
    """Return the bits, the group size, and whether the zero points are stored less one."""
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    layout = stored.setting(settings, key, ("gptq", "gptq_v2"), "gptq")
    stored.setting(settings, "is_marlin_format", (False,), False)
    stored.setting(settings, "pack_dtype", ("int32",), "int32")
    bits = stored.setting(settings, "bits", (4, 8))
    return int(bits), stored.group_size_of(settings.get("group_size", 128)), layout == "gptq"


def _settings_of(layer: str, settings: Settings) -> Settings:
    """GPTQModel lets patterns give layers other settings."""
    overrides: Any = settings.get("dynamic") or {}
    for pattern, own in overrides.items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), layer):
            return settings | own
    return settings


def read(settings: Settings, tensors: Tensors) -> Weights:
    for layer in stored.stems(tensors, ".qweight"):
        try:
            bits, size, is_less_one = _variant(own := _settings_of(layer, settings))
        except ValueError as error:
            raise ValueError(f"{layer}.qweight: {error}") from error
        words = take(tensors, f"{layer}.qweight", torch.int32, None, None)
        fields = stored.fields_of(words.T, bits)
        rows, columns = fields.shape
        groups, zero_words = stored.groups_in(columns, size), block_count(rows, 32 // bits)
        scales = take(tensors, key := f"{layer}.scales", FLOAT_DTYPES, groups, rows)
        zeros = take(tensors, f"{layer}.qzeros", torch.int32, groups, zero_words)
        # The ones were taken from whole words, so a zero point of 0 has borrowed from the next.
        zeros = stored.fields_of(zeros + _ONES[bits] * is_less_one, bits)[:, :rows]
        is_mixed = bool(own.get("desc_act")) and not own.get("static_groups")
        order = stored.take_order(tensors, f"{layer}.g_idx", columns, size, is_mixed)
        factors = stored.finite(key, scales).T, zeros.T
        yield f"{layer}.weight", stored.integer_weight(fields, bits, size, *factors, order)
