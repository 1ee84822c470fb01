"""The exact integer product of row-major tensors."""

import torch
from torch import Tensor

from nybble.errors import DtypeError
from nybble.functional.int8 import int8_linear_matmul


def _operands(
    A: Tensor, B: Tensor, out: Tensor | None, transposed_A: bool, transposed_B: bool
) -> tuple[Tensor, Tensor]:
    """Return two tensors whose plain product is what was asked for."""
    if (A.dim(), B.dim()) in ((2, 2), (3, 2), (3, 3)):
        if B.dim() == 3 and out is not None and out.dim() == 2 and A.shape[:2] == B.shape[:2]:
            return A.flatten(end_dim=1).T, B.flatten(end_dim=1)
        left, right = A.mT if transposed_A else A, B.mT if transposed_B else B
        if left.shape[-1] == right.shape[-2] and (B.dim() == 2 or len(A) == len(B)):
            return left, right
    raise ValueError(
        f"cannot multiply A of shape {tuple(A.shape)} by B of shape {tuple(B.shape)} "
        f"(transposed_A={transposed_A}, transposed_B={transposed_B})"
    )


def check_matmul(
    A: Tensor,
    B: Tensor,
    out: Tensor | None,
    transposed_A: bool,
    transposed_B: bool,
    expected_type: torch.dtype | None = torch.int8,
) -> tuple[int, ...]:
    """Return the shape of `igemm`'s result, or raise if the arguments do not fit together."""
    if expected_type is not None and {A.dtype, B.dtype} != {expected_type}:
        raise DtypeError(f"A and B must be {expected_type}, got {A.dtype} and {B.dtype}")
    left, right = _operands(A, B, out, transposed_A, transposed_B)
    shape = (*left.shape[:-1], right.shape[-1])
    if out is not None and out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}")
    return shape


def igemm(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
) -> Tensor:
    """Return `A @ B` exactly, in int32, for int8 tensors of 2 by 2, 3 by 2 or 3 by 3 dimensions.

    A flag transposes its operand first. For `A` [b, s, i] and `B` [b, s, o], an `out` of shape
    [i, o] asks for the sum over both b and s.
    """
    check_matmul(A, B, out, transposed_A, transposed_B)
    left, right = _operands(A, B, out, transposed_A, transposed_B)
    return int8_linear_matmul(left, right.mT, out)


def batched_igemm(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
) -> Tensor:
    """`igemm` for two tensors of three dimensions."""
    if A.dim() != 3 or B.dim() != 3:
        raise ValueError(
            f"A and B need three dimensions, got {tuple(A.shape)} and {tuple(B.shape)}"
        )
    return igemm(A, B, out, transposed_A, transposed_B)
