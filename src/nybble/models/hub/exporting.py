"""Saving int4 and fp8 models as compressed-tensors, the container that vLLM and SGLang serve."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nybble.formats.groups import Groups, pack_bits
from nybble.formats.weight import PackedWeight
from nybble.formats.weights import FP8, Int4, SymmetricInt4
from nybble.internals.transformers import names_of_split_experts, stored_names, use_stored_names
from nybble.models.annotations import Model
from nybble.models.experts.stack import stacks_of
from nybble.models.quantize.report import QuantizationReport
from nybble.models.quantize.selection import float_expert_bytes, is_linear
from nybble.nn.parametrize import quantized_attributes
from nybble.nn.quantized_layer import QuantizedLayer


class _Unfit(Exception):
    """compressed-tensors has no place for a part of the model."""


@dataclasses.dataclass(frozen=True)
class Export:
    """What to save in place of the model's own tensors and settings, and what to say of it."""

    tensors: dict[str, Tensor] | None = None
    note: str | None = None

    def amended(self, report: QuantizationReport) -> QuantizationReport:
        needs = report.needs_nybble if self.tensors is None else ()
        notes = (*report.notes, *filter(None, [self.note]))
        return dataclasses.replace(report, needs_nybble=needs, notes=notes)


def prepare_export(model: Model, report: QuantizationReport | None) -> Export:
    """If the model can be written as compressed-tensors, change its config to say so."""
    if report is None or report.quant not in (Int4.name, SymmetricInt4.name, FP8.name):
        return Export()
    tensors, formats = model.state_dict(), set()
    try:
        for key, layers in _packed_layers(model):
            for name in [name for name in tensors if name == key or name.startswith(f"{key}.")]:
                del tensors[name]
            for name, weight in layers.items():
                formats.add(weight.format)
                tensors |= {f"{name}.{end}": x for end, x in _entries(weight, model.dtype).items()}
        if len(formats) > 1:
            raise _Unfit("layers in several formats")
    except _Unfit as error:
        return Export(note=f"not written as compressed-tensors, since the model has {error}")
    floats = [name for name, module in model.named_modules() if _is_float_layer(module)]
    use_stored_names(model)
    ignored = sorted({*floats, *stored_names(model, floats)})
    model.config.quantization_config = _settings(formats.pop(), ignored)
    return Export(tensors, "written as compressed-tensors")


def _is_float_layer(module: nn.Module) -> bool:
    """Servers build routers from linear layers, whatever they are here."""
    is_matrix = getattr(module._parameters.get("weight"), "ndim", 0) == 2
    return is_matrix and not isinstance(module, QuantizedLayer | nn.Embedding)


def _packed_layers(model: Model) -> Iterator[tuple[str, dict[str, PackedWeight]]]:
    """Yield the key of each packed parameter, and the linear layers that it is to be saved as."""
    if float_expert_bytes(model):  # which servers would take for quantized
        raise _Unfit("experts in floats")
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLayer) and (weight := module.packed_weight()):
            if not is_linear(module):
                raise _Unfit("quantized embeddings")
            if (kind := getattr(module, "source_cls", nn.Linear)) is not nn.Linear:
                raise _Unfit(f"quantized {kind.__name__} layers")
            yield f"{name}.weight", {name: weight}
        stacks = stacks_of(module)
        if len(stacks) < len(quantized_attributes(module)):
            raise _Unfit("quantized convolutions")
        for attribute, (stack, codes) in stacks.items():
            if stack.transposed or not (parts := names_of_split_experts(model, attribute)):
                raise _Unfit("experts that its checkpoints keep stacked")
            yield f"{name}.{attribute}", dict(_split(name, parts, stack.packed(codes)))


def _split(name: str, parts: list[str], stack: PackedWeight) -> Iterator[tuple[str, PackedWeight]]:
    experts, rows, columns = stack.shape
    pieces = stack.format.reshape(stack, (experts * len(parts), rows // len(parts), columns))
    for index in range(experts * len(parts)):
        piece: Any = stack.format.select(pieces, index)
        yield f"{name}.{index // len(parts)}.{parts[index % len(parts)]}", piece.map(Tensor.clone)


def _entries(weight: PackedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    if not isinstance(weight.format, Int4 | FP8):
        raise _Unfit(f"layers in {weight.format.name}")
    groups = Groups.of(weight)
    codes, scales = groups.codes.data, groups.scales.to(dtype)
    if not torch.equal(scales.float(), groups.scales):  # readers cast them to the model's dtype
        raise _Unfit(f"scales that {dtype} does not hold")
    if groups.is_float:
        return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": scales}
    if groups.columns % groups.group_size:
        raise _Unfit(f"rows of {groups.columns}, which groups of {groups.group_size} do not fill")
    entries = {"weight_packed": codes.view(torch.int32), "weight_scale": scales}
    if groups.zero_points is not None:
        zeros = pack_bits(pad(groups.zero_points.T, (0, -groups.rows % 8)), 4)
        words = zeros.view(-1).view(torch.int32).view(len(zeros), -1)
        entries["weight_zero_point"] = words.T.contiguous()
    return entries | {"weight_shape": torch.tensor(weight.shape)}


def _settings(format: Any, ignored: list[str]) -> dict[str, Any]:
    layout = "float-quantized" if format.is_float else "pack-quantized"
    weights = {
        "num_bits": format.bits,
        "type": "float" if format.is_float else "int",
        "symmetric": "zero_points" not in format.tensor_names,
        "strategy": "group" if format.group_size else "channel",
        "group_size": format.group_size or None,
        "dynamic": False,
    }
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": layout}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }
