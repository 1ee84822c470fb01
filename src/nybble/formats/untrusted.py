"""First checks on what a checkpoint holds, made before any of it is copied, computed or printed."""

import math
import reprlib
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from nybble.errors import DtypeError
from nybble.internals.pytorch import wraps_data

_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}
# With strides of 0, a file of a few bytes can hold a tensor of any size.
_MAX_REPEATED_BYTES = 1 << 20
_MAX_CHARACTERS = 160
_MAX_DIMENSIONS = 64
_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxlist, self.maxtuple = 2, 100, 12, 12

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() < 128 else f"a number of {x.bit_length()} bits"

    def repr_instance(self, x: Any, level: int) -> str:
        return "a tensor" if isinstance(x, Tensor) else super().repr_instance(x, level)


def brief(value: object) -> str:
    """Return a `repr` for a message, which is short and quick whatever `value` is."""
    text = _Brief().repr(value)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."


def stored_tensor(name: str, value: object, device: Device = "cpu") -> Tensor:
    """Return `value`, detached, if it is an ordinary tensor that can be copied to `device`.

    With no `device` it stays where it is, which may be the meta device.
    """
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        raise ValueError(f"{name} is not a dense tensor, but {_kind_of(value)}")
    if value.dtype not in _DTYPES:
        raise DtypeError(f"{name} cannot be {value.dtype}")
    if value.is_meta:
        if device is not None and torch.device(device).type != "meta":
            raise ValueError(f"{name} is on the meta device, and so has no values")
    elif not wraps_data(value):
        held = value.untyped_storage().nbytes()
        if value.numel() * value.itemsize > held + _MAX_REPEATED_BYTES:
            raise ValueError(f"{name} claims {value.numel()} elements, but holds {held} bytes")
    return value.detach()


def stored_floats(name: str, value: object, device: Device) -> Tensor:
    """Return a copy of a tensor. Floats are widened, as some loaders cast all to 16 bits."""
    tensor = stored_tensor(name, value, device)
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(device, dtype, copy=True)


def stored_number(name: str, value: object) -> Any:
    """Return the number in a tensor of one element, and anything that is no tensor as it is."""
    if not isinstance(value, Tensor):
        return value
    tensor = stored_tensor(name, value)
    if tensor.numel() != 1:
        raise ValueError(f"{name} must be one number, but has {tensor.numel()}")
    return tensor.item()


def stored_shape(shape: object) -> torch.Size:
    if not (
        isinstance(shape, list | tuple)
        and len(shape) <= _MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(filter(None, shape)) < 2**63
    ):
        raise ValueError(f"shape must hold the sizes of a tensor, got {brief(shape)}")
    return torch.Size(shape)


def stored_dtype(name: object) -> torch.dtype:
    if not isinstance(name, str) or name not in _FLOATS:
        raise ValueError(f"dtype must be one of {', '.join(_FLOATS)}, got {brief(name)}")
    return _FLOATS[name]


def _kind_of(value: object) -> str:
    if not isinstance(value, Tensor):
        return brief(value)
    return "a nested one" if value.is_nested else f"one of layout {value.layout}"
