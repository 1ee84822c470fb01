"""Weights in groups. 4-bit and trellis codes have kernels, and PyTorch decodes the others."""

import torch

from nybble.backends import dequantized
from nybble.backends.groups import in_stored_order, placed
from nybble.backends.native.bindings import Calls, typed
from nybble.backends.native.groups import groups_arguments
from nybble.backends.plan import ALIGNMENT, Operand, aligned
from nybble.backends.sycl.bindings import MAX_NARROW_BATCH, is_on_matrix_units
from nybble.formats.groups import Groups
from nybble.formats.weight import PackedWeight


def _has_kernel(groups: Groups) -> bool:
    fits = groups.is_trellis or (
        groups.bits == 4 and (groups.columns | groups.group_size) % 16 == 0
    )
    is_countable = min(groups.rows, groups.columns) > 0 and groups.rows | groups.columns < 1 << 30
    return fits and is_countable and groups.codes.data_ptr() % 8 == 0


def dequantize_groups(call: Calls, weight: PackedWeight, dtype: torch.dtype, out: Operand) -> None:
    if not _has_kernel(groups := Groups.of(weight)) or out.data_ptr() % ALIGNMENT:
        return dequantized.dequantize(call.plan, weight, dtype, out)
    call("dequantize_groups", *groups_arguments(groups), *typed(placed(call.plan, groups, out)))


def matmul_groups(
    call: Calls,
    x: Operand,
    weight: PackedWeight,
    bias: Operand | None,
    transpose: bool,
    out: Operand,
) -> None:
    plan, batch = call.plan, x.shape[:-1].numel()
    if not _has_kernel(groups := Groups.of(weight)):
        return dequantized.matmul_dequantized(plan, x, weight, bias, transpose, out)
    x, bias, out = in_stored_order(plan, groups, x, bias, transpose, out)
    is_on_units = not groups.is_trellis and is_on_matrix_units(x, weight, run=16)
    if is_on_units or (transpose and batch <= MAX_NARROW_BATCH):
        product = *typed(aligned(plan, x)), batch, transpose, *typed(bias), out
        return call("matmul_groups", *groups_arguments(groups), *product)
    # Most CPUs multiply 16-bit floats several times more slowly than float32.
    matrix = plan.temporary(weight.shape, torch.float32 if plan.device.type == "cpu" else x.dtype)
    call("dequantize_groups", *groups_arguments(groups), *typed(matrix))
    dequantized.multiply(plan, x, matrix, bias, transpose, out)


BINDINGS = (dequantize_groups, matmul_groups)
