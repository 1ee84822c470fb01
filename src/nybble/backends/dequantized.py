"""Products that decode the weight first, and then use PyTorch's dense product.

That is the fastest way for batches that are bound by arithmetic, and the only way for a format
that has no kernels of its own.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from nybble.backends import by_name
from nybble.backends.plan import Operand, Plan, in_pytorch
from nybble.formats.weight import PackedWeight

# With other sizes, cuBLAS is so slow in 16 bits that padding everything pays.
_ALIGNMENT = 8
_DESCRIPTION = "PyTorch's dense product"


def is_aligned(shape: Sequence[int]) -> bool:
    return (shape[0] | shape[1]) % _ALIGNMENT == 0


def multiply(
    plan: Plan, x: Operand, matrix: Operand, bias: Operand | None, transpose: bool, out: Operand
) -> None:
    """Add the product with a decoded weight, which may be padded with zeros."""
    sizes = (out.shape[-1], x.shape[-1])[:: 1 if transpose else -1]
    is_plain = matrix.shape == sizes and is_aligned(sizes) and matrix.dtype == x.dtype
    if is_plain and bias is None and len(x.shape) > 1:
        # This way takes a third less host time than a product with `out`.
        product = linear if transpose else torch.matmul
        step = plan.returned_by(out, _DESCRIPTION, _plain, product, x, matrix, plan.device.type)
    else:
        step = in_pytorch(_DESCRIPTION, _general, x, matrix, bias, transpose, out)
    plan.main.append(step)


def _plain(product: Callable[..., Tensor], x: Tensor, matrix: Tensor, device_type: str) -> Tensor:
    if torch.is_grad_enabled():
        x = x.detach()
    if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) != x.dtype:
        with torch.autocast(device_type, enabled=False):
            return product(x, matrix)
    return product(x, matrix)


def _general(x: Tensor, matrix: Tensor, bias: Tensor | None, transpose: bool, out: Tensor) -> None:
    if not is_aligned(matrix.shape) and x.is_cuda and x.dtype != torch.float32:
        matrix = pad(matrix, (0, -matrix.shape[1] % _ALIGNMENT, 0, -matrix.shape[0] % _ALIGNMENT))
    matrix = matrix.T if transpose else matrix
    (depth, width), rows = matrix.shape, out.view(-1, out.shape[-1])
    x = x.detach().view(len(rows), x.shape[-1]).to(matrix.dtype)
    if depth != x.shape[1]:
        x = pad(x, (0, depth - x.shape[1]))
    is_direct = width == rows.shape[1] and x.dtype == out.dtype
    result = rows if is_direct else x.new_empty(len(rows), width)
    # Autocast leaves calls with `out` alone.
    if bias is None:
        torch.mm(x, matrix, out=result)
    else:
        bias = bias.detach().to(x.dtype)
        bias = bias if len(bias) == width else pad(bias, (0, width - len(bias)))
        torch.addmm(bias, x, matrix, out=result)
    if not is_direct:
        rows.copy_(result[:, : rows.shape[1]])


def dequantize(plan: Plan, weight: PackedWeight, dtype: torch.dtype, out: Operand) -> None:
    description = f"dequantize {weight.format.name} in PyTorch"
    plan.main.append(plan.returned_by(out, description, weight.format.decode, weight, dtype))


def matmul_dequantized(
    plan: Plan,
    x: Operand,
    weight: PackedWeight,
    bias: Operand | None,
    transpose: bool,
    out: Operand,
) -> None:
    # Most CPUs multiply 16-bit floats several times more slowly than float32.
    matrix = plan.temporary(weight.shape, torch.float32 if plan.device.type == "cpu" else x.dtype)
    dequantize(plan, weight, matrix.dtype, matrix)
    multiply(plan, x, matrix, bias, transpose, out)


# Formats in groups name kernels of their own, which a backend may replace.
HELPERS = by_name([dequantize, matmul_dequantized])
HELPERS |= {"dequantize_groups": dequantize, "matmul_groups": matmul_dequantized}
