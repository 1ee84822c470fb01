"""compressed-tensors, as llm-compressor writes it.

A layer has `weight_scale`, and either `weight` in int8 or FP8, or `weight_packed`: int32 words of
integers that were made unsigned, or bytes of two E2M1 floats.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.formats.scales import FLOAT_DTYPES, block_count
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.grouped import grouped
from nybble.models.readers import fp8, stored
from nybble.models.readers.stored import Settings, Tensors, Weights, take

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = "tensor", "channel", "group", "tensor_group", "block"


class _Scheme(NamedTuple):
    bits: int
    is_float: bool
    block: tuple[int, int]  # the rows and columns that share a scale; 0 is all
    is_symmetric: bool
    is_mixed: bool  # by activation order, so that a group is not a run of columns


def check(settings: Settings) -> None:
    stored.setting(settings, "format", _FORMATS)
    stored.setting(settings.get("sparsity_config") or {}, "format", ("dense",), "dense")
    for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(not x["location"].startswith("weight") for x in group["apply"]):
            raise ValueError("its transform_config rotates activations, which nybble does not do")
    if not _schemes(settings):
        raise ValueError("its config_groups quantize no weights")


def _schemes(settings: Settings) -> list[_Scheme]:
    groups = (settings.get("config_groups") or {}).values()
    return [_scheme(group["weights"]) for group in groups if group.get("weights")]


def _scheme(weights: Settings) -> _Scheme:
    size = stored.group_size_of(weights.get("group_size"))
    strategy = stored.setting(weights, "strategy", _STRATEGIES, "group" if size else "tensor")
    block = {"tensor": (0, 0), "channel": (1, 0)}.get(strategy, (1, size))
    return _Scheme(
        int(stored.setting(weights, "num_bits", (4, 8), 8)),
        stored.setting(weights, "type", ("int", "float"), "int") == "float",
        fp8.block_of(weights.get("block_structure")) if strategy == "block" else block,
        weights.get("symmetric", True),
        str(weights.get("actorder")).lower() in ("group", "dynamic", "true"),
    )


def read(settings: Settings, tensors: Tensors) -> Weights:
    """The sizes of a layer's tensors say which of the schemes it has."""
    schemes = sorted(set(_schemes(settings)), key=lambda x: (not x.is_symmetric, x), reverse=True)
    for layer in stored.stems(tensors, ".weight_scale"):
        keys = [f"{layer}.weight{end}" for end in _ENDS if f"{layer}.weight{end}" in tensors]
        own, errors = {key: tensors.pop(key) for key in keys}, []
        for scheme in schemes:
            try:
                yield f"{layer}.weight", _weight(dict(own), f"{layer}.weight", scheme)
                break
            except ValueError as error:
                errors.append(str(error))
        else:
            raise ValueError("; or else ".join(dict.fromkeys(errors)))


_ENDS = "", "_packed", "_shape", "_scale", "_global_scale", "_zero_point", "_g_idx"


def _weight(tensors: Tensors, key: str, scheme: _Scheme) -> PackedWeight:
    def scales_for(shape: Any, dtypes: Any) -> Tensor:
        scales = take(tensors, f"{key}_scale", dtypes)
        return stored.for_each_row(f"{key}_scale", scales, shape, scheme.block)

    size = scheme.block[1]
    if not scheme.is_float:
        fields = _integers(tensors, key, scheme.bits)
        scales = scales_for(fields.shape, FLOAT_DTYPES)
        zeros = _zero_points(tensors, f"{key}_zero_point", fields.shape, scheme)
        order = stored.take_order(tensors, f"{key}_g_idx", fields.shape[1], size, scheme.is_mixed)
        return stored.integer_weight(fields, scheme.bits, size, scales, zeros, order)
    if f"{key}_g_idx" in tensors or not scheme.is_symmetric:
        raise ValueError(f"{key} has floats with zero points or groups out of order")
    if scheme.bits == 8:
        floats = fp8.take_floats(tensors, key)
        return fp8.float_weight(floats, scales_for(floats.shape, fp8.SCALE_DTYPES), size)
    codes = take(tensors, f"{key}_packed", torch.uint8, None, None)
    shape, divisors = torch.Size((len(codes), 2 * codes.shape[1])), None
    scales = scales_for(shape, (torch.float8_e4m3fn, *fp8.SCALE_DTYPES))
    if scales.dtype == torch.float8_e4m3fn:
        divisor = take(tensors, name := f"{key}_global_scale", FLOAT_DTYPES).float()
        divisors = stored.for_each_row(name, divisor, shape, (0, 0))
        stored.finite(name, 1 / divisor)
    return grouped(shape, 4, size, is_float=True, codes=codes, scales=scales, divisors=divisors)


def _unsigned(key: str, signed: Tensor, bits: int) -> Tensor:
    shifted = signed.view(torch.uint8) + (1 << bits - 1)
    if int(shifted.max()) >> bits:
        raise ValueError(f"{key} holds numbers of more than {bits} bits")
    return shifted


def _integers(tensors: Tensors, key: str, bits: int) -> Tensor:
    if key in tensors:
        return _unsigned(key, take(tensors, key, torch.int8, None, None), bits)
    rows, columns = take(tensors, f"{key}_shape", (torch.int64, torch.int32), 2).tolist()
    words = take(tensors, f"{key}_packed", torch.int32, rows, block_count(columns, 32 // bits))
    return stored.fields_of(words, bits)[:, :columns]


def _zero_points(tensors: Tensors, key: str, shape: torch.Size, scheme: _Scheme) -> Tensor:
    bits, (rows, columns) = scheme.bits, shape
    if scheme.is_symmetric and key not in tensors:
        return torch.tensor(1 << bits - 1)
    if key in tensors and tensors[key].dtype == torch.int32:  # packed along the rows
        sizes = block_count(rows, 32 // bits), stored.groups_in(columns, scheme.block[1])
        return stored.fields_of(take(tensors, key, torch.int32, *sizes).T, bits).T[:rows]
    signed = stored.for_each_row(key, take(tensors, key, torch.int8), shape, scheme.block)
    return _unsigned(key, signed, bits)
