"""Argument checks that several ops share."""

import torch
from torch import Tensor

from nybble.errors import DtypeError
from nybble.formats.scales import FLOAT_DTYPES


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise DtypeError(f"{name} must be float32, float16 or bfloat16, got {dtype}")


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
