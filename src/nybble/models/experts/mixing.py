"""The forward pass of transformers' fused experts, on packed weights.

Nothing here asks the host which experts were chosen, so it runs under CUDA graphs and compiles.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble import ops
from nybble.autograd.autocast import autocast_input
from nybble.autograd.experts import grouped_linear
from nybble.internals.pytorch import may_autocast
from nybble.internals.transformers import (
    activate_experts,
    finish_experts,
    grouped_mm,
    has_usual_gate,
)
from nybble.models.experts.stack import Stack

_ALIGNMENT = 8  # of the rows that PyTorch's grouped product reads


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class _Projection(NamedTuple):
    """The sum of a packed stack's product and of chains of float ones, each [experts, in, out]."""

    stack: Stack | None
    codes: Any
    bias: Tensor | None
    chains: list[tuple[Tensor, ...]]
    is_transposed: bool  # the module's weight

    @classmethod
    def of(cls, module: Any, name: str) -> "_Projection":
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        all_held, is_transposed = module._modules.get("parametrizations", ()), module.is_transposed
        held: Any = all_held[name] if name in all_held else ()  # noqa: SIM401
        if len(held) != 1 or not isinstance(stack := held[0], Stack):
            weight = getattr(module, name)
            return cls(None, None, bias, [(weight if is_transposed else weight.mT,)], is_transposed)
        chains: list[tuple[Tensor, ...]] = []
        for left, right in stack.updates:
            first, second = (left, right) if is_transposed else (right.mT, left.mT)
            more = -first.shape[2] % _ALIGNMENT
            padded = pad(first, (0, more)), pad(second, (0, 0, 0, more))
            chains.append((padded[0].contiguous(), padded[1].contiguous()))
        return cls(stack, held.original, bias, chains, is_transposed)

    def __call__(self, x: Tensor, choices: Tensor, ends: Tensor | None) -> Tensor:
        """With `ends`, the rows are sorted by expert, and each expert's end there."""
        terms = []
        if (stack := self.stack) is not None:
            transpose = stack.transposed == self.is_transposed
            terms.append(grouped_linear(x, stack.packed(self.codes), self.bias, choices, transpose))
        elif self.bias is not None:
            terms.append(self.bias.to(x.dtype)[choices])
        for chain in self.chains:
            term = x
            for matrices in chain:
                if ends is None:
                    term = (term[:, :, None] @ matrices[choices].to(x.dtype))[:, :, 0]
                else:
                    term = grouped_mm(term.squeeze(1), matrices.to(x.dtype), ends).unsqueeze(1)
            terms.append(term)
        return sum(terms[1:], terms[0])


def mix_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Return the weighted sum of each token's experts. transformers names the arguments."""
    up, down = (_Projection.of(module, name) for name in projection_names(module))
    x, choices, ends = hidden_states[:, None], top_k_index.long(), None
    if up.stack is not None and up.stack.compute_dtype is not None:
        x = x.to(up.stack.compute_dtype)
    x = autocast_input(x) if may_autocast() else x

    # Few rows each take a copy of their float matrices. Many share them, sorted by expert.
    chains = up.chains + down.chains
    if chains and choices.numel() > (experts := len(chains[0][0])):
        ascending, order = choices.flatten().sort(stable=True)
        numbers = torch.arange(experts, device=x.device)
        ends = torch.searchsorted(ascending, numbers, right=True, out_int32=True)
        x = _placed(x.repeat_interleave(choices.shape[1], dim=0), order.argsort())
        choices = ascending[:, None]

    # Reentrant checkpoints first run without gradients, and both runs must round alike.
    infers = not (module.training or torch.is_grad_enabled())
    inner = up(x, choices, ends)
    if infers and has_usual_gate(module):
        inner = ops.gated(inner, None, "silu")
    else:
        inner = activate_experts(module, inner.flatten(0, 1)).unflatten(0, choices.shape)
    inner = inner.to(x.dtype)
    rows = finish_experts(module, down(inner, choices, ends).flatten(0, 1), choices.flatten())
    rows = rows if ends is None else _placed(rows, order)
    rows, shares = rows.unflatten(0, top_k_index.shape), top_k_weights
    total = ops.add_experts(rows, shares) if infers else (rows * shares[..., None]).sum(1)
    return total.to(hidden_states.dtype)


def _placed(rows: Tensor, places: Tensor) -> Tensor:
    """Permute. The gradient of an index would be summed by atomics or a sort; this one gathers."""
    return torch.empty_like(rows).index_copy_(0, places, rows)
