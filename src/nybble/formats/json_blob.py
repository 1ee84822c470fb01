"""A JSON object stored as a uint8 tensor, so that it fits in a safetensors file."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nybble.formats.untrusted import stored_tensor

_MAX_BYTES = 1 << 16


def pack_dict_to_tensor(source_dict: Mapping[str, Any]) -> Tensor:
    """Return the UTF-8 JSON of `source_dict` as a 1-D uint8 tensor on the CPU."""
    return torch.tensor(list(json.dumps(source_dict).encode()), dtype=torch.uint8, device="cpu")


def unpack_tensor_to_dict(tensor_data: Tensor) -> dict[str, Any]:
    """Read back what `pack_dict_to_tensor` wrote: a 1-D uint8 tensor of up to 64 KiB."""
    tensor_data = stored_tensor("packed JSON", tensor_data)
    if tensor_data.dtype != torch.uint8 or tensor_data.dim() != 1:
        raise ValueError(
            "packed JSON must be a 1-D uint8 tensor, "
            f"got {tensor_data.dtype} of shape {tuple(tensor_data.shape)}"
        )
    if len(tensor_data) > _MAX_BYTES:
        raise ValueError(f"packed JSON may take {_MAX_BYTES} bytes, but has {len(tensor_data)}")
    try:
        parsed = json.loads(bytes(tensor_data.tolist()).decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the tensor does not hold valid JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"packed JSON must be an object, got {type(parsed).__name__}")
    return parsed
