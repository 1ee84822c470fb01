"""The default codebooks on a device, without a copy from the host at each call."""

import torch
from torch import Tensor

from nybble.formats.codebooks import create_dynamic_map
from nybble.formats.four_bit import TABLES
from nybble.internals.pytorch import is_traced

_VALUES = {**TABLES, "dynamic": tuple(create_dynamic_map().tolist())}
_on_device: dict[tuple[str, torch.device], Tensor] = {}


def shared_table(name: str, like: Tensor) -> Tensor:
    """Return the table `name` on the device of `like`. It must be neither changed nor kept."""
    if torch.compiler.is_compiling() or is_traced():
        return like.new_tensor(_VALUES[name], dtype=torch.float32)  # a fake must not be cached
    key = (name, like.device)
    if key not in _on_device:
        _on_device[key] = torch.tensor(_VALUES[name], dtype=torch.float32, device=like.device)
    return _on_device[key]


def table_on(name: str, like: Tensor) -> Tensor:
    """Each state gets its own copy, because safetensors refuses tensors that share memory."""
    return shared_table(name, like).clone()


def code_for(code: Tensor | None, values: Tensor) -> Tensor:
    """Return a float32 copy of `code`, or of the dynamic map, on the device of `values`."""
    if not isinstance(values, Tensor):
        raise TypeError(f"A must be a tensor, got {type(values).__name__}")
    if code is None:
        return table_on("dynamic", values)
    if not isinstance(code, Tensor) or not code.is_floating_point():
        raise TypeError(f"code must be a float tensor, got {getattr(code, 'dtype', type(code))}")
    return code.detach().to(values.device, torch.float32, copy=True)
