"""The stages that lead from float weights to packed ones. Each is left out unless it is planned."""

import collections
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nybble.errors import is_our_mistake
from nybble.formats.weight import PackedWeight
from nybble.models.calibrate.batches import ModelInput
from nybble.models.calibrate.calibration import Calibration, calibrated_member
from nybble.models.calibrate.distillation import Distillation, sample_windows
from nybble.models.calibrate.outputs import output_hessians
from nybble.models.calibrate.sensitivity import sensitivities
from nybble.models.hub.sources import first_line
from nybble.models.quantize import methods
from nybble.models.quantize.budget import Budget
from nybble.models.quantize.plan import Plan
from nybble.models.quantize.progress import progress_bar
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import some_of
from nybble.models.quantize.selection import Target
from nybble.models.quantize.weights import Weights

_WINDOWS_FOR_WIDTHS, _WINDOWS_FOR_OUTPUTS = 8, 24
_FEWEST_SAMPLED = 4  # windows: half are for gptq, and of the others one is held out


class Stages:
    """`groups` are the targets that share a parameter. Afterwards, `plan` is as it turned out."""

    def __init__(
        self, model: Any, groups: list[list[Target]], plan: Plan, weights: Weights, progress: bool
    ) -> None:
        self._model, self._groups, self._weights = model, collections.deque(groups), weights
        self.plan, self._bar = plan, functools.partial(progress_bar, progress)
        self._outputs: dict[str, Tensor] = {}

    def quantized(self) -> Iterator[tuple[list[Target], PackedWeight]]:
        """Calibration comes before the first result. Each group is let go as it is yielded."""
        if self.plan.recipe.has_budget:
            self._choose_widths()
        if self.plan.recipe.method != "distill":
            yield from self._rounded()
            return
        with self._weights.read_often():
            distilled = self._distilled()
        yield from distilled

    def _distilled(self) -> Iterator[tuple[list[Target], PackedWeight]]:
        batch: Any = self.plan.batch
        sampled = self.plan.journal.step("text", lambda: self._sampled(batch.first))
        for_rounding, for_tuning = sampled.chunk(2)
        windows = torch.cat([batch.first.cpu(), for_rounding])
        self.plan = dataclasses.replace(self.plan, batch=batch._replace(args=(windows,), kwargs={}))
        self._measure_outputs(windows)
        rounded = list(self._rounded())
        self.plan = dataclasses.replace(self.plan, batch=batch)
        with self._bar("tuning", for_tuning.numel(), "tokens") as advance:
            distillation = Distillation(self._model, rounded, self._weights)
            tuned, before, after = distillation.run(for_tuning, self.plan.journal, advance)
        self._note(
            f"distilled on {sampled.numel():,} tokens of the model's own text; "
            f"on some that were held out, tuning took KL from {before:.4f} to {after:.4f}"
        )
        return zip((group for group, _ in rounded), tuned, strict=True)

    def _note(self, note: str) -> None:
        self.plan = dataclasses.replace(self.plan, notes=(*self.plan.notes, note))

    def _choose_widths(self) -> None:
        groups, batch = list(self._groups), self.plan.batch
        budget = Budget(self._model, groups, self.plan.recipe)
        assert batch is not None  # or there would be no plan
        parts = _spread_parts(batch, _WINDOWS_FOR_WIDTHS)
        with self._bar("measuring", len(parts), "windows") as advance:
            arguments = self._model, groups, self._weights, parts, advance
            costs = self.plan.journal.step("costs", lambda: sensitivities(*arguments))
        groups, note = budget.spend(costs)
        self._groups = collections.deque(groups)
        self._note(note)

    def _measure_outputs(self, windows: Tensor) -> None:
        parts = _spread_parts(ModelInput((windows,), {}), _WINDOWS_FOR_OUTPUTS)
        layers = [first for first, *others in self._groups if not others]
        with self._bar("measuring", len(parts), "windows") as advance:
            arguments = self._model, layers, self._weights, parts, advance
            self._outputs = self.plan.journal.step("outputs", lambda: output_hessians(*arguments))

    def _sampled(self, text: Tensor) -> Tensor:
        """The text comes from a quick copy in NF4, since the float weights may be on disk."""
        quick = [
            (group, self._by(methods.by_absmax, group[0]._replace(quant="nf4"), Recipe()))
            for group in self._groups
        ]
        count = max(_FEWEST_SAMPLED, self.plan.recipe.distill_tokens // text.shape[1])
        with self._bar("sampling", count * text.shape[1], "tokens") as advance:
            return sample_windows(self._model, quick, self._weights, text, count, advance)

    def _by(self, method: Any, target: Target, recipe: Recipe) -> PackedWeight:
        return method(target.oriented(self._weights.values_of(target)), target, recipe)

    def _rounded(self) -> Iterator[tuple[list[Target], PackedWeight]]:
        sizes = {x.name: x.weight.numel() for x in itertools.chain(*self._groups)}
        total = sum(sizes[group[0].name] for group in self._groups)
        with self._bar("quantizing", total, "weights") as advance:
            calibrated = self._calibrated(lambda target: advance(sizes.pop(target.name, 0)))
            while self._groups:
                first, *_ = group = self._groups.popleft()
                weight = calibrated.pop((calibrated_member(group) or first).name, None)
                if weight is None:
                    weight = self._uncalibrated(first)
                    advance(sizes.pop(first.name, 0))
                yield group, weight

    def _uncalibrated(self, target: Target) -> PackedWeight:
        recipe, name = self.plan.recipe, f"{target.name}, uncalibrated"
        method = methods.by_absmax if recipe.method == "absmax" else methods.by_search
        format, device = recipe.format(target.quant), self._weights.device_of(target)
        return self.plan.journal.weight(
            name, format, device, lambda: self._by(method, target, recipe)
        )

    def _calibrated(self, advance: Callable[[Target], object]) -> dict[str, PackedWeight]:
        plan, layers = self.plan, list(filter(None, map(calibrated_member, self._groups)))
        if plan.batch is None:
            return {}
        if not layers:
            self.plan = plan.uncalibrated(*plan.notes if plan.recipe.has_budget else ())
            return {}
        calibration = Calibration(self._model, layers, plan, self._weights, advance, self._outputs)
        try:
            calibrated = calibration.run(plan.batch)
        except Exception as error:
            if not plan.is_unasked or is_our_mistake(error):
                raise
            # Such as a model that needs images too, or a GPU with no room for the activations.
            note = f"not calibrated, as the model failed on the built-in text: {first_line(error)}"
            warnings.warn(note, RuntimeWarning, stacklevel=2)
            self.plan = plan.uncalibrated(note)
            return {}
        if missed := [layer.name for layer in layers if layer.name not in calibrated]:
            self._note(f"calibration did not reach {some_of(missed)}: quantized by search")
        if rare := calibration.rare_experts:
            self._note(f"{rare} experts were rarely chosen, and were fitted to other tokens too")
        return calibrated


def _spread_parts(batch: ModelInput, count: int) -> list[ModelInput]:
    parts = list(batch.parts())
    return parts[:: max(1, len(parts) // count)][:count]
