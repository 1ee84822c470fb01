"""The floating-point gradients of a linear layer, which the quantized products share."""

import torch
from torch import Tensor


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(end_dim=-2)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    # Most CPUs multiply 16-bit floats several times more slowly than float32.
    return torch.float32 if tensor.device.type == "cpu" else tensor.dtype


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Return [outputs, inputs] for the output's gradient and the input."""
    dtype = compute_dtype(grad)
    return as_rows(grad).to(dtype).T @ as_rows(x).to(dtype)


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return as_rows(grad).sum(dim=0, dtype=torch.float32).to(dtype)


def straight_through(rounded: Tensor, exact: Tensor) -> Tensor:
    """Return `rounded` with the derivative of `exact`, if a second derivative is being recorded."""
    if not (torch.is_grad_enabled() and exact.requires_grad):
        return rounded
    return rounded.detach() + (exact - exact.detach()).to(rounded.dtype)
