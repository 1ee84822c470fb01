"""Choosing what to measure an adapter's effect on, and measuring it."""

from typing import Any

import torch
from torch import nn

from nybble.errors import is_our_mistake
from nybble.models.annotations import AdaptedModel, Tokenizer
from nybble.models.calibrate.batches import (
    ModelInput,
    Samples,
    make_batch,
)
from nybble.models.calibrate.texts import EVALUATION_TEXT
from nybble.models.hub.classes import takes_text
from nybble.models.merge.addition import Sketches, cast_floats
from nybble.models.merge.requantization import Requantization
from nybble.models.merge.survival import (
    MEASURED_TOKENS,
    NotFinite,
    OutputProbe,
    Survival,
    projection,
    sketch,
)
from nybble.models.quantize.dequantize import (
    float_weight,
)

BUILT_IN = "the built-in text"


def measuring_batch(
    model: nn.Module,
    text: Samples | None,
    tokenizer: Tokenizer | None,
    field: str | None,
    requantize: Requantization,
) -> tuple[ModelInput | None, str]:
    if text is not None:
        return make_batch(model, text, tokenizer, MEASURED_TOKENS, field), "the given text"
    if requantize.is_fitted and (held_out := requantize.held_out()) is not None:
        return held_out, "a held-out part of the calibration text"
    if tokenizer is not None and takes_text(model) and not requantize.is_fitted:
        return make_batch(model, EVALUATION_TEXT, tokenizer, MEASURED_TOKENS), BUILT_IN
    return requantize.batch, "the calibration inputs"


class Measure:
    """What survives, by the model's outputs if there is an input for it, and else by its layers."""

    def __init__(self, model: AdaptedModel, batch: ModelInput | None, is_optional: bool) -> None:
        self._tuned = self._untuned = None
        if batch is not None:
            self._probe = OutputProbe(batch)
            try:
                self._tuned = self._probe.observe(model.get_base_model())
            except Exception as error:  # such as that of a model which needs images too
                if not is_optional or is_our_mistake(error) or isinstance(error, NotFinite):
                    raise
        self.by_outputs = self._tuned is not None
        if self.by_outputs:
            with model.disable_adapter():
                self._untuned = self._probe.observe(model.get_base_model())

    def __call__(
        self, merged: nn.Module, sketches: Sketches, dtype: torch.dtype, working: torch.dtype
    ) -> Survival:
        if self._tuned is None or self._untuned is None:
            return _layer_survival(merged, sketches)
        # In the precision of the other two, so that only the weights differ.
        cast_floats(merged, working if dtype.itemsize < working.itemsize else dtype)
        outputs: Any = self._probe.observe(merged)
        cast_floats(merged, dtype)
        return self._probe.survival(self._untuned, self._tuned, outputs)


def _layer_survival(model: nn.Module, sketches: Sketches) -> Survival:
    rows = [
        torch.stack([*pair, sketch(float_weight(model.get_submodule(name), torch.float32))])
        for name, pair in sketches.items()
    ]
    return Survival(projection(*torch.cat(rows, dim=1)) if rows else None)
