"""Meeting a size, by giving each weight the trellis format that its sensitivity earns."""

import collections
import heapq
import math
from collections.abc import Sequence

from torch import nn

from nybble.formats.weights.trellis import WIDTHS
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import format_bytes
from nybble.models.quantize.selection import Target
from nybble.nn.parametrize import as_matrix

# What a file takes beside the values: for a tensor's line in its header, and for a weight's other
# three tensors and its settings.
_FOR_A_TENSOR, _FOR_A_WEIGHT = 130, 500
_NEAR_ENOUGH = 0.98


class Budget:
    """It needs only shapes and dtypes, and raises at once if the size is too small."""

    def __init__(self, model: nn.Module, groups: Sequence[list[Target]], recipe: Recipe) -> None:
        self._groups, self._count = groups, sum(item.numel() for item in model.parameters())
        self._sizes = [_sizes_of(group[0]) for group in groups]
        stored = {id(item): item for item in model.state_dict(keep_vars=True).values()}
        floats = sum(item.nbytes + _FOR_A_TENSOR for item in stored.values())
        self._fixed = floats + sum(_FOR_A_WEIGHT - group[0].weight.nbytes for group in groups)
        self._limit = recipe.size or int(self._count * (recipe.bits or 0) / 8)
        if self._limit < (least := self._total([0] * len(groups))):
            bits = math.ceil(800 * least / self._count) / 100
            raise ValueError(
                f"the model does not fit into {format_bytes(self._limit)}; the smallest size is "
                f"{format_bytes(least, rounds_up=True)}, or {bits:.2f} bits a weight"
            )

    def _total(self, widths: Sequence[int]) -> int:
        return self._fixed + sum(x[at] for x, at in zip(self._sizes, widths, strict=True))

    def spend(self, costs: Sequence[float]) -> tuple[list[list[Target]], str]:
        """Return the groups with their formats, and a note on them."""

        def error(widths: list[int]) -> float:
            return sum(cost * WIDTHS[at].error for cost, at in zip(costs, widths, strict=True))

        count = len(self._groups)
        widths = self._raised([0] * count, costs)
        if self._total(widths) < _NEAR_ENOUGH * self._limit:
            # What is left does not pay for a large weight's next bit. Others may give theirs up.
            lacking = [group for group in range(count) if widths[group] + 1 < len(WIDTHS)]
            starts = [[(widths[x] + 1) * (x == group) for x in range(count)] for group in lacking]
            others = [self._raised(x, costs) for x in starts if self._total(x) <= self._limit]
            widths = min([widths, *others], key=error)
        chosen = [
            [target._replace(quant=WIDTHS[at].name) for target in group]
            for group, at in zip(self._groups, widths, strict=True)
        ]
        return chosen, self._note(widths)

    def _raised(self, widths: list[int], costs: Sequence[float]) -> list[int]:
        """The next bit always goes where it saves the most for each byte."""

        def offer(group: int) -> tuple[float, int, int]:
            now, sizes = widths[group], self._sizes[group]
            price = sizes[now + 1] - sizes[now]
            saving = costs[group] * (WIDTHS[now].error - WIDTHS[now + 1].error)
            return -saving / max(price, 1), price, group

        left = self._limit - self._total(widths)
        offers = sorted(offer(group) for group, at in enumerate(widths) if at + 1 < len(WIDTHS))
        while offers:
            _, price, group = heapq.heappop(offers)
            if price <= left:
                widths[group], left = widths[group] + 1, left - price
                if widths[group] + 1 < len(WIDTHS):
                    heapq.heappush(offers, offer(group))
        return widths

    def _note(self, widths: list[int]) -> str:
        total, counts = self._total(widths), sorted(collections.Counter(widths).items())
        shares = ", ".join(f"{count} in {WIDTHS[at].name}" for at, count in counts)
        note = f"{8 * total / self._count:.2f} bits a weight in all: {shares}"
        if total >= _NEAR_ENOUGH * self._limit:
            return note
        if min(widths) + 1 < len(WIDTHS):
            return f"{note}; to fill more of {format_bytes(self._limit)} would add to the error"
        return f"{note}; no wider format fills more of {format_bytes(self._limit)}"


def _sizes_of(target: Target) -> list[int]:
    values = target.as_held(target.weight.to("meta"))
    rows, columns = as_matrix(values, target.kind == "experts").shape
    return [format.bytes_for(rows, columns) for format in WIDTHS]
