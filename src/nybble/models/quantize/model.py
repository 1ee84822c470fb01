"""Quantizing a model in place."""

import sys
from collections.abc import Iterable

import torch
from torch import nn

from nybble.formats.four_bit import DEFAULT_BLOCKSIZE
from nybble.models.annotations import Model, Tokenizer
from nybble.models.calibrate.batches import CALIBRATION_TOKENS, Samples
from nybble.models.hub import stored_config
from nybble.models.quantize.edits import refuse_edits
from nybble.models.quantize.plan import Plan, plan_for
from nybble.models.quantize.recipe import DISTILL_TOKENS, Recipe
from nybble.models.quantize.replacement import LayerReplacer
from nybble.models.quantize.report import (
    QuantizationReport,
    float_experts_notice,
    model_bytes,
)
from nybble.models.quantize.selection import Selection, float_expert_bytes, select_weights
from nybble.models.quantize.stages import Stages
from nybble.models.quantize.weights import Weights


def quantize_model(
    model: nn.Module,
    quant: str = "nf4",
    *,
    method: str | None = None,
    calibration: Samples | bool | None = None,
    tokenizer: Tokenizer | None = None,
    calibration_tokens: int = CALIBRATION_TOKENS,
    skip: Iterable[str] | None = None,
    blocksize: int = DEFAULT_BLOCKSIZE,
    compress_statistics: bool = True,
    signed_scales: bool = False,
    embeddings: str | bool | None = None,
    head: str | bool | None = None,
    convolutions: str | bool | None = None,
    experts: str | bool | None = None,
    compute_dtype: torch.dtype | None = None,
    quant_storage: torch.dtype = torch.uint8,
    threshold: float = 6.0,
    progress: bool = False,
    field: str | None = None,
    bits: float | None = None,
    size: int | None = None,
    distill_tokens: int = DISTILL_TOKENS,
) -> QuantizationReport:
    """Quantize the `nn.Linear` and GPT-2 `Conv1D` layers of `model` in place, where they are.

    If a weight cannot be quantized, or calibration fails, this raises before it changes anything.

    Args:
        quant: the name of a weight format, such as "nf4", "int4" or "int8".
        method: "absmax", "search", "gptq" or "distill". By default gptq if there is calibration,
            else search; for int8, which also rounds its inputs, absmax.
        calibration: a data file, a list of texts or records, or the model's input: a tensor,
            a dict of keyword arguments, or several of either. By default a built-in text, if there
            is a tokenizer. False for none.
        tokenizer: for text; by default the one where a transformers model was loaded from.
        calibration_tokens: how much of the text to use. Time and memory grow with it.
        skip: modules to leave alone, with all below them. An entry is one or more dotted parts of
            a name, with wildcards if need be: "down_proj", "layers.0", "layers.*.mlp".
        signed_scales: let NF4 scales be negative, which lowers the error further.
        embeddings, head, convolutions, experts: a format for these too, or True for `quant`. A
            head that is tied to the embedding goes with it, and is stored once.
        blocksize, compress_statistics, compute_dtype, quant_storage: as for `Linear4bit`.
        threshold: as for `Linear8bitLt`.
        progress: show a progress bar, which needs tqdm.
        field: the field of the calibration records that holds the text, or several, with commas.
        bits, size: instead of `quant`, the bits for a weight on average, or the bytes, that the
            saved model may take. Each weight then gets a trellis format of 2 to 6 bits; so do the
            embeddings, the head and the experts, unless those options are False.
        distill_tokens: how much text the model writes for the method distill.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    recipe = Recipe(
        quant=quant,
        method=method,
        blocksize=blocksize,
        compress_statistics=compress_statistics,
        signed_scales=signed_scales,
        embeddings=embeddings,
        head=head,
        convolutions=convolutions,
        experts=experts,
        compute_dtype=compute_dtype,
        quant_storage=quant_storage,
        threshold=threshold,
        bits=bits,
        size=size,
        distill_tokens=distill_tokens,
    )
    selection = select_weights(model, skip, recipe)
    plan = plan_for(model, recipe, calibration, tokenizer, calibration_tokens, field)
    return quantize_selection(model, selection, plan, Weights(), progress)


@torch.inference_mode(False)  # the layers must stay usable for training
def quantize_selection(
    model: nn.Module, selection: Selection, plan: Plan, weights: Weights, progress: bool
) -> QuantizationReport:
    """Takes the targets out of `selection`, so that each float weight is freed when it is done."""
    names, bytes_before = tuple(selection.targets), model_bytes(model)
    stages, replacer = (
        Stages(model, selection.groups(), plan, weights, progress),
        LayerReplacer(model),
    )
    for first, *_ in selection.groups():
        weights.check(first)
    selection.targets.clear()

    if progress and plan.batch is not None and plan.batch.reading:
        print(plan.batch.reading, file=sys.stderr)  # now, as the rest may take hours
    with torch.no_grad():
        for group, weight in stages.quantized():
            replacer.install(group, weight, plan.recipe, transposed=group[0].is_transposed)
    recipe, notes = stages.plan.recipe, [*stages.plan.calibration_notes(), *stages.plan.notes]

    obstacles: tuple[str, ...] = ()
    if names and stored_config.is_transformers_model(model):
        has_skipped = "in the skip list" in selection.skipped.values()
        obstacles = describe_quantized(model, recipe, has_skipped)
        notes += [] if obstacles else stored_config.stock_warnings(model)
    if size := 0 if recipe.experts else float_expert_bytes(model):
        notes.append(float_experts_notice(size, f"pass --experts {recipe.quant} (experts=True)"))
    return QuantizationReport(
        "trellis codes" if recipe.has_budget else recipe.quant,
        bytes_before,
        model_bytes(model),
        names,
        selection.skipped,
        str(recipe.method),
        obstacles,
        tuple(notes),
    )


def describe_quantized(model: Model, recipe: Recipe, has_skipped: bool) -> tuple[str, ...]:
    """Make a transformers model fit for saving, and return what bitsandbytes could not load."""
    obstacles = stored_config.stock_obstacles(model, recipe)
    stored_config.describe_in_config(model, recipe, bool(obstacles))
    refuse_edits(model)
    stored_config.tag_as_base(model, recipe, has_skipped)
    return obstacles
