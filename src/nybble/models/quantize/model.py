"""Quantizing a model in place."""

import collections
import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from nybble.errors import is_our_mistake
from nybble.formats.four_bit import DEFAULT_BLOCKSIZE
from nybble.formats.weight import PackedWeight
from nybble.models.annotations import Model, Tokenizer
from nybble.models.calibrate.batches import CALIBRATION_TOKENS, Samples
from nybble.models.calibrate.calibration import Calibration, can_calibrate
from nybble.models.hub import stored_config
from nybble.models.hub.sources import first_line
from nybble.models.quantize import methods
from nybble.models.quantize.edits import refuse_edits
from nybble.models.quantize.plan import Plan, plan_for
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.replacement import LayerReplacer
from nybble.models.quantize.report import (
    QuantizationReport,
    float_experts_notice,
    model_bytes,
    some_of,
)
from nybble.models.quantize.selection import Selection, Target, float_expert_bytes, select_weights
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
) -> QuantizationReport:
    """Quantize the `nn.Linear` and GPT-2 `Conv1D` layers of `model` in place, where they are.

    If a weight cannot be quantized, or calibration fails, this raises before it changes anything.

    Args:
        quant: the name of a weight format, such as "nf4", "int4" or "int8".
        method: "absmax", "search" or "gptq". By default gptq if there is calibration, else search;
            for int8, which also rounds its inputs, absmax.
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
    groups, replacer = _by_parameter(selection.targets), LayerReplacer(model)
    for group in groups:
        weights.check(group[0])

    if progress and plan.batch is not None and plan.batch.reading:
        print(plan.batch.reading, file=sys.stderr)  # now, as the rest may take hours
    with _progress_bar(groups, progress) as advance, torch.no_grad():
        calibrated, plan = _calibrate(model, groups, plan, weights, advance)
        recipe, notes = plan.recipe, [*plan.calibration_notes(), *plan.notes]
        method = methods.by_absmax if recipe.method == "absmax" else methods.by_search
        while groups:
            first, *_ = group = groups.popleft()
            if (weight := calibrated.pop(first.name, None)) is None:
                weight = method(first.oriented(weights.values_of(first)), first, recipe)
                advance(first)
            replacer.install(group, weight, recipe, transposed=first.is_transposed)

    obstacles: tuple[str, ...] = ()
    if names and stored_config.is_transformers_model(model):
        has_skipped = "in the skip list" in selection.skipped.values()
        obstacles = describe_quantized(model, recipe, has_skipped)
        notes += [] if obstacles else stored_config.stock_warnings(model)
    if size := 0 if recipe.experts else float_expert_bytes(model):
        notes.append(float_experts_notice(size, f"pass --experts {recipe.quant} (experts=True)"))
    return QuantizationReport(
        recipe.quant,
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


def _by_parameter(targets: dict[str, Target]) -> collections.deque[list[Target]]:
    """Move `targets` into groups that share a parameter."""
    groups = collections.defaultdict(list)
    for target in targets.values():
        groups[id(target.weight)].append(target)
    targets.clear()
    return collections.deque(groups.values())


def _calibrate(
    model: nn.Module,
    groups: Iterable[list[Target]],
    plan: Plan,
    weights: Weights,
    advance: Callable[[Target], None],
) -> tuple[dict[str, PackedWeight], Plan]:
    """Return the weights that calibration made, and the plan as it turned out."""
    layers = [first for first, *rest in groups if can_calibrate(first) and not rest]
    if plan.batch is None:
        return {}, plan
    if not layers:
        return {}, plan.uncalibrated()
    calibration = Calibration(model, layers, plan.recipe, weights, advance)
    try:
        calibrated = calibration.run(plan.batch)
    except Exception as error:
        if not plan.is_unasked or is_our_mistake(error):
            raise
        # Such as a model that needs images too, or a GPU with no room for the activations.
        note = f"not calibrated, as the model failed on the built-in text: {first_line(error)}"
        warnings.warn(note, RuntimeWarning, stacklevel=2)
        return {}, plan.uncalibrated(note)
    notes = list(plan.notes)
    if missed := [layer.name for layer in layers if layer.name not in calibrated]:
        notes.append(f"calibration did not reach {some_of(missed)}: quantized by search")
    if rare := calibration.rare_experts:
        notes.append(f"{rare} experts were rarely chosen, and were fitted to other tokens too")
    return calibrated, dataclasses.replace(plan, notes=tuple(notes))


@contextlib.contextmanager
def _progress_bar(
    groups: Iterable[list[Target]], is_shown: bool
) -> Iterator[Callable[[Target], None]]:
    if not is_shown:
        yield lambda target: None
        return
    from tqdm.auto import tqdm

    sizes = {group[0].name: group[0].weight.numel() for group in groups}
    with tqdm(
        total=sum(sizes.values()),
        desc="quantizing",
        unit=" weights",
        unit_scale=True,
        smoothing=0,
        mininterval=0.2 if sys.stderr.isatty() else 20,  # a log keeps every update
        maxinterval=60,
    ) as bar:

        def advance(target: Target) -> None:
            bar.update(sizes.pop(target.name, 0))

        yield advance
