"""DDP copies the first rank's parameters to the others. The scales must go with the codes.

They are no buffers, since DDP would send those again at every step, and casts would round them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nybble.nn.parametrize import Decoder
from nybble.nn.quantized_parameter import QuantizedParameter


def _scales_in(model: nn.Module, ignored: set[str]) -> Iterator[Tensor]:
    for name, parameter in model.named_parameters():
        if name in ignored:
            continue
        if isinstance(parameter, QuantizedParameter):
            yield from parameter.state_tensors()
        elif name.endswith(".original"):
            for part in model.get_submodule(name.rpartition(".")[0]).children():
                yield from part.state.tensors[1:] if isinstance(part, Decoder) else ()


def _copy_scales(parent: Any, name: str, child: nn.Module | None) -> None:
    is_wrapping = name == "module" and isinstance(parent, nn.parallel.DistributedDataParallel)
    if is_wrapping and child is not None and hasattr(parent, "process_group"):
        # Layers may share a table on one rank and not on another, so none is left out.
        for scales in _scales_in(child, parent.parameters_to_ignore):
            torch.distributed.broadcast(scales.data, group=parent.process_group, group_src=0)


nn.modules.module.register_module_module_registration_hook(_copy_scales)
