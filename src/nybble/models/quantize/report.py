"""What quantizing a model did."""

import collections
import dataclasses
import itertools
import math

from torch import nn

from nybble.nn.parametrize import Decoder
from nybble.nn.quantized_parameter import QuantizedParameter


@dataclasses.dataclass(frozen=True)
class QuantizationReport:
    """Sizes count every parameter, buffer and scale of the model, shared ones once.

    `quantized` names the layers that were replaced. `skipped` gives the reason for each other
    layer, or parameter of two or more dimensions, that was left as it is. `needs_nybble` lists
    what a saved transformers model holds that bitsandbytes cannot read.
    """

    quant: str
    bytes_before: int
    bytes_after: int
    quantized: tuple[str, ...]
    skipped: dict[str, str]
    method: str = "absmax"
    needs_nybble: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"{len(self.quantized)} layers in {self.quant}: "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}, "
            f"by {self.method}",
            *self.notes,
        ]
        names_by_reason = collections.defaultdict(list)
        for name, reason in self.skipped.items():
            names_by_reason[reason].append(name)
        for reason, names in names_by_reason.items():
            lines.append(f"skipped {some_of(names)}: {reason}")
        if self.needs_nybble:
            lines.append(
                f"stock bitsandbytes cannot read this model ({', '.join(self.needs_nybble)}); "
                "load it with nybble.load_model"
            )
        return "\n".join(lines)


def float_experts_notice(size: int, cure: str) -> str:
    return f"{format_bytes(size)} of experts stay in floats; to quantize them too, {cure}"


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def format_bytes(count: int, rounds_up: bool = False) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return (
                f"{math.ceil(100 * count / size) / 100:.2f} {unit}"
                if rounds_up
                else f"{count / size:.1f} {unit}"
            )
    return f"{count} B"


def model_bytes(model: nn.Module) -> int:
    """Return the bytes of the parameters, buffers and quantization states of `model`."""
    tensors = {
        id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())
    }
    for parameter in model.parameters():
        if isinstance(parameter, QuantizedParameter):
            tensors |= {id(tensor): tensor for tensor in parameter.state_tensors()}
    for module in model.modules():
        if isinstance(module, Decoder):
            tensors |= {id(tensor): tensor for tensor in module.state.tensors[1:]}
    return sum(tensor.nbytes for tensor in tensors.values())
