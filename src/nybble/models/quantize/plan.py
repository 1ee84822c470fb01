"""Choosing the method, and what to calibrate it with."""

import dataclasses

from torch import nn

from nybble.models.annotations import Tokenizer
from nybble.models.calibrate.batches import ModelInput, Samples, make_batch, own_tokenizer
from nybble.models.calibrate.texts import CALIBRATION_TEXT
from nybble.models.hub.classes import is_causal, takes_text
from nybble.models.hub.stored_config import is_transformers_model
from nybble.models.quantize.journal import Journal
from nybble.models.quantize.recipe import Recipe

_FEW_TOKENS = 1000


@dataclasses.dataclass(frozen=True)
class Plan:
    recipe: Recipe  # its method is settled
    batch: ModelInput | None = None
    notes: tuple[str, ...] = ()
    is_unasked: bool = False  # the caller named no method, calibration or tokenizer
    is_built_in: bool = False  # the text
    journal: Journal = dataclasses.field(default_factory=Journal)

    def calibration_notes(self) -> list[str]:
        if self.batch is None or self.batch.first.is_floating_point():
            return []
        count = self.batch.first.numel()
        advice = "; that is few, and more would lower the error" if count < _FEW_TOKENS else ""
        origin = "the built-in text" if self.is_built_in else "the given text"
        return [f"calibrated on {count:,} tokens of {origin}{advice}"]

    def uncalibrated(self, *notes: str) -> "Plan":
        return Plan(
            dataclasses.replace(self.recipe, method="search"), None, notes, journal=self.journal
        )


def plan_for(
    model: nn.Module,
    recipe: Recipe,
    calibration: Samples | bool | None,
    tokenizer: Tokenizer | None,
    tokens: int,
    field: str | None = None,
) -> Plan:
    method, is_given = recipe.method, calibration is not None and calibration is not False
    is_unasked = method is None and calibration is None and tokenizer is None
    needing = "a size" if recipe.has_budget else recipe.feeds_back and f"the method {method}"
    is_unasked &= not needing
    if method == "distill" and not (is_transformers_model(model) and is_causal(model)):
        raise ValueError("the method distill needs a causal language model of transformers")
    if field is not None and not is_given:
        raise ValueError("a field is named, but no calibration file or records are given")
    if method == "absmax" and is_given:
        raise ValueError("the method absmax uses no calibration; leave out one or the other")
    if method == "absmax" or not (method or is_given or recipe.format().gains_from_search):
        return Plan(dataclasses.replace(recipe, method="absmax"))

    notes = []
    if calibration is None and not takes_text(model):
        cause = f"the model's input is {model.main_input_name}, not text"
        if needing:
            raise ValueError(f"{needing} needs calibration, but {cause}")
        notes.append(f"not calibrated: {cause}; `quantize_model` takes tensors for that")
        calibration = False
    elif calibration is None:
        tokenizer = own_tokenizer(model) if tokenizer is None else tokenizer
        calibration = tokenizer is not None
        if not calibration and is_transformers_model(model):
            notes.append("not calibrated: pass `tokenizer` or `calibration` for a lower error")
    if calibration is False:
        if needing:
            raise ValueError(f"{needing} needs calibration, or a tokenizer for its own text")
        return Plan(recipe).uncalibrated(*notes)

    samples = CALIBRATION_TEXT if calibration is True else calibration
    batch = make_batch(model, samples, tokenizer, tokens, field)
    if method == "distill" and (
        batch.first.is_floating_point() or batch.first.dim() != 2 or batch.first.shape[1] < 2
    ):
        raise ValueError("the method distill needs text, or tokens as [windows, length]")
    if calibration is True:
        batch = batch._replace(reading=None)
    notes += filter(None, [batch.reading])
    recipe = dataclasses.replace(recipe, method=method or "gptq")
    return Plan(recipe, batch, tuple(notes), is_unasked, is_built_in=calibration is True)
