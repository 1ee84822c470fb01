"""What the backends' planners for weights in groups share."""

from collections.abc import Callable

import torch
from torch import Tensor

from nybble.backends.plan import Operand, Plan, Step, in_pytorch
from nybble.formats.groups import Groups


def in_stored_order(
    plan: Plan,
    groups: Groups,
    x: Operand,
    bias: Operand | None,
    transpose: bool,
    out: Operand,
    reordering: Callable[[Plan, Operand, Operand, Operand], Step] | None = None,
) -> tuple[Operand, Operand | None, Operand]:
    """Return the input, bias and output of a kernel that knows nothing of the columns' `order`.

    A backend's own `reordering` picks the columns of one matrix, and must stay within its bounds.
    """

    def picked(operand: Operand) -> Operand:
        if groups.order is None:
            return operand
        copy = plan.temporary(operand.shape, operand.dtype)
        operands = operand, groups.order, copy
        if reordering and groups.order.shape[0] == 1:
            plan.prologue.append(reordering(plan, *operands))
        else:
            plan.prologue.append(in_pytorch("reordering the input", _pick, *operands))
        return copy

    if transpose:
        return picked(x), bias, out
    return x, bias and picked(bias), placed(plan, groups, out)


def placed(plan: Plan, groups: Groups, out: Operand) -> Operand:
    """Return where a kernel is to write columns in their stored order."""
    if groups.order is None:
        return out
    stored = plan.temporary(out.shape, out.dtype)
    plan.epilogue.append(in_pytorch("reordering the result", _place, stored, groups.order, out))
    return stored


def _as_stacks(order: Tensor, *tensors: Tensor) -> list[Tensor]:
    stacks = [tensor.detach().view(len(order), -1, order.shape[1]) for tensor in tensors]
    return [order.long()[:, None].expand_as(stacks[0]), *stacks]


def _pick(x: Tensor, order: Tensor, out: Tensor) -> None:
    columns, x, out = _as_stacks(order, x, out)
    torch.gather(x, 2, columns, out=out)


def _place(stored: Tensor, order: Tensor, out: Tensor) -> None:
    columns, stored, out = _as_stacks(order, stored, out)
    out.scatter_(2, columns, stored)
