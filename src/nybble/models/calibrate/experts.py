"""Quantizing each of a block's experts from the tokens that are routed to it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.weight import PackedWeight
from nybble.internals.transformers import activate_experts, finish_experts
from nybble.models.calibrate.gptq import InputStatistics, importance_of
from nybble.models.quantize import methods
from nybble.models.quantize.plan import Plan
from nybble.models.quantize.selection import Target
from nybble.models.quantize.weights import Weights

# An expert with fewer tokens borrows others, each at a share of the usual routing weight.
FEWEST_TOKENS = 256
_BORROWED_SHARE = 0.5


class _Projection:
    """One of the block's two stacks, quantized a matrix at a time."""

    def __init__(self, target: Target, plan: Plan, weights: Weights) -> None:
        recipe, self._journal = plan.recipe, plan.journal
        self._target, self._format = target, recipe.format(target.quant)
        # Nested scales belong to the whole stack, and are made when its parts are joined.
        self._recipe = dataclasses.replace(recipe, compress_statistics=False)
        self._values = target.oriented(weights.values_of(target))
        self._bias = None
        if target.module.has_bias:
            self._bias = weights.read(target.module, f"{target.attribute}_bias").float()
        self._parts: list[PackedWeight] = []

    def __len__(self) -> int:
        return len(self._values)

    def quantize_next(self, inputs: Tensor, shares: Tensor) -> Tensor:
        """Return the outputs for `inputs`, [halves, tokens, in]. A token counts by its share."""
        target, recipe, expert = self._target, self._recipe, len(self._parts)
        values, is_paired = self._values[expert], len(inputs) == 2
        weight, weighted = values.float(), inputs[-1] * shares
        if not torch.stack(inputs.aminmax()).square().isfinite().all():
            raise ValueError(f"calibration gives {target.name} a NaN or infinite input")
        outputs = [inputs[0] @ weight.T]

        def quantized() -> PackedWeight:
            if not recipe.feeds_back:
                return methods.by_search(values, target, recipe, importance_of(weighted))
            statistics, wanted = (
                InputStatistics(weighted, is_paired, self._format.is_rotated),
                weight,
            )
            if is_paired:
                wanted = statistics.refit(weight, (outputs[0] * shares).T @ weighted)
            return methods.by_gptq(values, target, recipe, statistics, wanted)

        name, format = f"{target.name} {expert}", recipe.format(target.quant)
        part = self._journal.weight(name, format, values.device, quantized)
        self._parts.append(part)
        if is_paired:
            outputs.append(inputs[1] @ ops.dequantize(part, torch.float32).T)
        both = torch.stack(outputs)
        return both if self._bias is None else both + self._bias[expert]

    def joined(self) -> PackedWeight | None:
        return self._format.join(self._parts)


class ExpertCalibration:
    """`targets` are a module's first and second stack. `rare` counts the experts that borrowed."""

    def __init__(self, targets: list[Target], plan: Plan, weights: Weights) -> None:
        self._module: Any = targets[0].module
        self._projections = {x.name: _Projection(x, plan, weights) for x in targets}
        self.rare = 0

    def run(self, x: Tensor, choices: Tensor, routing: Tensor, halves: int) -> Tensor:
        """Quantize, and return what the module would. Of two halves, the second gets the codes."""
        (up, down), module = self._projections.values(), self._module
        x, usual = x.float().unflatten(0, (halves, -1)), routing.float().abs().mean()
        gates = x.new_zeros(len(choices), len(up)).scatter_add_(1, choices.long(), routing.float())
        out = torch.zeros_like(x)
        for expert, gate in enumerate(gates.T.unflatten(1, (halves, -1))):
            # An error in an expert's output is multiplied by the token's routing weight.
            shares = gate.abs().amax(0)
            self._borrow(shares, _BORROWED_SHARE * float(usual) or 1.0)
            tokens = shares.nonzero()[:, 0]
            shares = shares[tokens, None] / shares.max()
            inner = up.quantize_next(x[:, tokens], shares)
            inner = activate_experts(module, inner.flatten(0, 1)).unflatten(0, (halves, -1))
            rows = down.quantize_next(inner, shares).flatten(0, 1)
            rows = finish_experts(module, rows, choices.new_full((len(rows),), expert))
            out.index_add_(1, tokens, rows.unflatten(0, (halves, -1)) * gate[:, tokens, None])
        return out.flatten(0, 1)

    def _borrow(self, shares: Tensor, share: float) -> None:
        others = (shares == 0).nonzero()[:, 0]
        lacking = min(FEWEST_TOKENS, len(shares)) - (len(shares) - len(others))
        if lacking > 0:
            self.rare += 1
            shares[others[:: len(others) // lacking][:lacking]] = share

    def results(self) -> dict[str, PackedWeight]:
        """A stack is left out if its format's blocks would span two experts."""
        joined = {name: projection.joined() for name, projection in self._projections.items()}
        return {name: weight for name, weight in joined.items() if weight is not None}
