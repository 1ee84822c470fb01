"""Merging a peft LoRA adapter into its base model."""

from typing import Any, NamedTuple

import torch
from torch import nn

from nybble.models.annotations import AdaptedModel, Tokenizer
from nybble.models.calibrate.batches import Samples, own_tokenizer
from nybble.models.merge.addition import adapted_layers, add_adapters, float_dtype
from nybble.models.merge.measure import BUILT_IN, Measure, measuring_batch
from nybble.models.merge.report import MergeReport
from nybble.models.merge.requantization import Requantization
from nybble.models.merge.snapshot import Snapshot
from nybble.models.quantize.journal import Journal
from nybble.ops.checks import check_float

# Rounding takes a small change to a weight back, so a calibrated merge tries again with the
# change enlarged, until about all of the effect is kept.
_LEAST_SHARE, _MOST_SHARE, _ATTEMPTS = 0.93, 1.1, 3


class MergedModel(NamedTuple):
    """What `merge_lora` returns."""

    model: nn.Module
    report: MergeReport


def merge_lora(
    model: AdaptedModel,
    quant: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    text: Samples | None = None,
    tokenizer: Tokenizer | None = None,
    **options: Any,
) -> MergedModel:
    """Merge the active adapters of a peft LoRA model, and return its base model, changed in place.

    A quantized base is decoded first: those are the weights that the adapter was trained with.
    After an error or Ctrl-C, `model` is as it was.

    Args:
        quant: None keeps the sum in `dtype`. A format quantizes it; to keep a short fine-tune
            then, give its own text as `calibration`.
        dtype: of the floats. By default the model's own; without `quant`, bfloat16 in place
            of float32.
        text: what to measure the adapter's effect on, in any form that `calibration` takes. By
            default a part of `calibration`, or else a built-in text, if there is a tokenizer.
        tokenizer, options: as for `quantize_model`.
    """
    adapted_layers(model)
    before = Snapshot(model)
    try:
        return merge_in_place(model, quant, dtype, text, tokenizer, before, **options)
    except BaseException:
        before.restore()
        raise


@torch.inference_mode(False)
@torch.no_grad()
def merge_in_place(
    model: AdaptedModel,
    quant: str | None = None,
    dtype: torch.dtype | None = None,
    text: Samples | None = None,
    tokenizer: Tokenizer | None = None,
    before: Snapshot | None = None,
    field: str | None = None,
    defers: bool = False,
    journal: Journal | None = None,
    **options: Any,
) -> MergedModel:
    """`merge_lora` for a model that is not needed if this fails, which saves memory.

    If it `defers`, the merged weights are computed whenever they are used, and not kept.
    """
    layers, base = len(adapted_layers(model)), model.get_base_model()
    working = float_dtype(base)
    if dtype is None:
        dtype = torch.bfloat16 if quant is None and working.itemsize > 2 else working
    check_float("dtype", dtype)
    tokenizer = own_tokenizer(base) if tokenizer is None else tokenizer
    requantize = Requantization(base, quant, tokenizer, field, options)
    batch, measured_on = measuring_batch(base, text, tokenizer, field, requantize)
    measure = Measure(model, batch, is_optional=measured_on == BUILT_IN)
    notes = [batch.reading] if batch is not None and batch.reading and text is not None else []
    attempts = _ATTEMPTS if requantize.is_fitted and measure.by_outputs else 1
    before = before or (Snapshot(model) if attempts > 1 else None)

    gain, gains, last = 1.0, dict[str, float](), (0.0, 0.0)
    for attempts_left in reversed(range(attempts)):
        merged, sketches = add_adapters(model, dtype, gains, defers)
        quantization = requantize(merged, (journal or Journal()).part(gain, dtype))
        survival = measure(merged, sketches, dtype, working)
        share = 1.0 if survival.share is None else survival.share
        is_kept = share >= _LEAST_SHARE and (share <= _MOST_SHARE or not gains)
        if is_kept or not (attempts_left and before and quantization):
            break
        gain, last = _next_gain(last, (gain, share)), (gain, share)
        gains = dict.fromkeys(quantization.quantized, gain)
        before.restore()
    if gains:
        notes.append(f"enlarged the adapter's changes {gain:.2f} times, as rounding shrinks them")
    if not measure.by_outputs:
        measured_on = "random inputs to each layer"
    report = MergeReport(layers, dtype, measured_on, *survival, quantization, tuple(notes))
    return MergedModel(merged, report)


def _next_gain(earlier: tuple[float, float], latest: tuple[float, float]) -> float:
    """Each is a gain and the share that it kept. Returns where their line reaches a share of 1."""
    (gain, share), slope = latest, (latest[1] - earlier[1]) / (latest[0] - earlier[0])
    return min(max(gain + (1 - share) / max(slope, 0.01), (3 + gain) / 4), 2 * gain)
