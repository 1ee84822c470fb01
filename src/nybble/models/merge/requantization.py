"""Quantizing a merged model."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import nn

from nybble.models.annotations import Tokenizer
from nybble.models.calibrate.batches import (
    CALIBRATION_TOKENS,
    ModelInput,
)
from nybble.models.calibrate.texts import WINDOW
from nybble.models.hub.streaming import quantize_deferred
from nybble.models.merge.survival import MEASURED_TOKENS
from nybble.models.quantize.journal import Journal
from nybble.models.quantize.model import quantize_model
from nybble.models.quantize.plan import plan_for
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import QuantizationReport
from nybble.models.quantize.selection import select_weights

_HELD_OUT = 6  # one calibration window in so many is measured on instead, if there is no text


class Requantization:
    """`quantize_model`, with its arguments checked before anything is merged."""

    def __init__(
        self,
        model: nn.Module,
        quant: str | None,
        tokenizer: Tokenizer | None,
        field: str | None,
        options: dict[str, Any],
    ) -> None:
        inspect.signature(quantize_model).bind(model, **options)
        self._plan, self.batch, self.is_fitted = None, None, False
        if quant is None:
            if options:
                raise ValueError(f"{', '.join(options)} would have no effect without `quant`")
            return
        self._skip, self._progress = options.pop("skip", None), options.pop("progress", False)
        if self._skip is not None and not isinstance(self._skip, str):
            self._skip = list(self._skip)
        calibration = options.pop("calibration", None)
        is_given = calibration is not None and not isinstance(calibration, bool)
        tokens = options.pop("calibration_tokens", CALIBRATION_TOKENS)
        recipe = Recipe(quant, **options)
        select_weights(model, self._skip, recipe)
        self._plan = plan_for(
            model, recipe, calibration, tokenizer, tokens, field if is_given else None
        )
        self.batch = self._plan.batch
        self.is_fitted = is_given and self._plan.recipe.feeds_back

    def held_out(self) -> ModelInput | None:
        """Take some rows from the calibration text, if it can spare them."""
        if self._plan is None or self.batch is None or self.batch.reading is None:
            return None
        if (rows := self.batch.rows) < _HELD_OUT:
            return None
        is_held = torch.arange(rows) % _HELD_OUT == _HELD_OUT // 2
        rest = self.batch.map(lambda x: x[~is_held])._replace(reading=self.batch.reading)
        self._plan = dataclasses.replace(self._plan, batch=rest)
        return self.batch.map(lambda x: x[is_held][: MEASURED_TOKENS // WINDOW])

    def __call__(self, model: nn.Module, journal: Journal) -> QuantizationReport | None:
        if (plan := self._plan) is None:
            return None
        if plan.batch is not None:  # only calibrated runs are long enough for a journal
            plan = dataclasses.replace(
                plan, journal=journal.part(plan.recipe, plan.batch.first.tolist(), self._skip)
            )
        return quantize_deferred(model, self._skip, plan, self._progress)
