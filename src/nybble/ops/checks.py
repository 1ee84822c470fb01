"""Argument checks that several ops share."""

import torch
from torch import Tensor

from nybble.errors import DtypeError, OutOfRange, SparseGradient
from nybble.formats.scales import check_float as check_float

# A view of freed storage has its offset for an address. Above this one, hot paths need not ask.
LOW_ADDRESS = 1 << 40


def has_memory(tensor: Tensor) -> bool:
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def check_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise DtypeError(f"{name} must be {dtype}, got {tensor.dtype}")


def check_bias(bias: Tensor | None, features: int) -> None:
    if bias is None:
        return
    if not isinstance(bias, Tensor):
        raise TypeError(f"bias must be a tensor, got {type(bias).__name__}")
    check_float("bias", bias.dtype)
    if bias.shape != (features,):
        raise ValueError(f"bias must have shape ({features},), got {tuple(bias.shape)}")


def check_features(x: Tensor, features: int) -> None:
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(
            f"the input has shape {tuple(x.shape)}, but the weight takes {features} features"
        )


def check_matrix(name: str, tensor: Tensor) -> None:
    if tensor.dim() != 2:
        raise ValueError(f"{name} must be a matrix, but has shape {tuple(tensor.shape)}")


def check_indices(name: str, indices: Tensor, size: int) -> None:
    """Require integers in [0, size). This waits for the device, so it is not for hot paths."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise DtypeError(f"{name} must be int32 or int64, got {indices.dtype}")
    if indices.numel() and not indices.is_meta:
        low, high = torch.stack(indices.aminmax()).tolist()
        if low < 0 or high >= size:
            raise OutOfRange(f"{name} holds {low if low < 0 else high}, outside 0 to {size - 1}")


def check_same_device(**tensors: Tensor) -> None:
    if len({tensor.device for tensor in tensors.values()}) > 1:
        raise ValueError(
            ", but ".join(f"{name} is on {item.device}" for name, item in tensors.items())
        )


def check_dense_gradient(grad: Tensor) -> None:
    if grad.layout is not torch.strided:
        raise SparseGradient(
            f"the gradient of shape {tuple(grad.shape)} is sparse, and nybble's optimizers need "
            "dense ones: use sparse=False, and skip_zeros=True to leave unused rows alone"
        )
