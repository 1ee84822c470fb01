"""A mixture of experts in any format, one expert at a time. This reads the choices on the host."""

from typing import Any

import torch
from torch import Tensor

from nybble.backends.reference.joined import linear
from nybble.formats.weight import PackedWeight


def decode_experts(stack: PackedWeight, experts: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values of the matrices whose numbers are `experts`, without the host."""
    count, rows, columns = stack.shape
    wanted = experts[..., None] * rows + torch.arange(rows, device=experts.device)
    matrix = stack.format.reshape(stack, (count * rows, columns))
    return stack.format.decode_rows(matrix, wanted, dtype)


def _product(
    x: Tensor, stack: PackedWeight, expert: int, bias: Tensor | None, transpose: bool
) -> Tensor:
    if (matrix := stack.format.select(stack, expert)) is not None:
        return linear(x, matrix, bias, transpose)
    values = decode_experts(stack, torch.tensor(expert, device=x.device), torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        product = x.float() @ (values.T if transpose else values)
    return (product if bias is None else product + bias).to(x.dtype)


@torch.no_grad()
def grouped_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    choices: Tensor,
    transpose: bool,
    out: Tensor,
) -> None:
    inputs, results = x.flatten(0, 1), out.flatten(0, 1)
    ascending, order = choices.view(-1).sort(stable=True)
    experts, counts = (item.tolist() for item in ascending.unique_consecutive(return_counts=True))
    sources = order // (len(results) // len(inputs))
    for expert, rows, own in zip(experts, order.split(counts), sources.split(counts), strict=True):
        if 0 <= expert < weight.shape[0]:
            own_bias = None if bias is None else bias[expert]
            results[rows] = _product(inputs[own], weight, expert, own_bias, transpose)
        else:
            results[rows] = 0


@torch.no_grad()
def route(x: Tensor, router: Tensor, bias: Tensor | None, chosen: int, *rest: Any) -> None:
    (among_chosen, choices, shares), logits = rest, x.new_empty(len(x), len(router))
    offsets = x.new_zeros(()) if bias is None else bias.to(x.dtype)
    scores = torch.addmm(offsets, x, router.T.to(x.dtype), out=logits).float()
    choices.copy_(scores.argsort(dim=1, descending=True, stable=True)[:, :chosen])
    own = scores.softmax(1).gather(1, choices)
    shares.copy_(own / own.sum(1, keepdim=True) if among_chosen else own)


@torch.no_grad()
def add_experts(results: Tensor, shares: Tensor, out: Tensor) -> None:
    out.copy_((results.float() * shares[..., None]).sum(1))


KERNELS = (grouped_linear, route, add_experts)
