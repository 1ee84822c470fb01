"""Weights in groups: which of them the C++ kernels take, and with what arguments."""

import torch

from nybble.backends import dequantized
from nybble.backends.groups import in_stored_order, placed
from nybble.backends.native.bindings import Calls, typed
from nybble.backends.native.groups import groups_arguments
from nybble.backends.plan import Operand
from nybble.formats.groups import Groups
from nybble.formats.weight import PackedWeight

_RUN = 32  # columns that the widest build decodes at a time


def has_kernel(groups: Groups) -> bool:
    if groups.is_trellis and groups.columns % groups.group_size:
        return False
    has_halves = groups.group_size == 16 and groups.bits == (4 if groups.is_float else 6)
    is_aligned = groups.columns % _RUN == 0 and (groups.group_size % _RUN == 0 or has_halves)
    return is_aligned and groups.rows * groups.columns > 0


def dequantize_groups(call: Calls, weight: PackedWeight, dtype: torch.dtype, out: Operand) -> None:
    if not has_kernel(groups := Groups.of(weight)):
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
    if not has_kernel(groups := Groups.of(weight)):
        return dequantized.matmul_dequantized(call.plan, x, weight, bias, transpose, out)
    x, bias, out = in_stored_order(call.plan, groups, x, bias, transpose, out)
    batch = x.shape[:-1].numel()
    call("matmul_groups", *groups_arguments(groups), *typed(x), batch, transpose, *typed(bias), out)


BINDINGS = (dequantize_groups, matmul_groups)
