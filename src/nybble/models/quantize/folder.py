"""From a stored model to a quantized folder."""

import dataclasses
import os
from collections.abc import Sequence

from nybble.errors import ModelError
from nybble.models.calibrate.batches import CALIBRATION_TOKENS, Samples
from nybble.models.hub.classes import is_causal
from nybble.models.hub.exporting import prepare_export
from nybble.models.hub.folders import save_model, staged_folder
from nybble.models.hub.loading import parse_device
from nybble.models.hub.record import write_record
from nybble.models.hub.sources import Source, explained
from nybble.models.hub.stored_config import MERGED_MARK
from nybble.models.hub.streaming import load_and_quantize
from nybble.models.quantize.budget import Budget
from nybble.models.quantize.journal import Journal
from nybble.models.quantize.plan import Plan, plan_for
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import QuantizationReport
from nybble.models.quantize.selection import select_weights


def quantize_to_folder(
    source: Source,
    out: str | os.PathLike[str],
    recipe: Recipe,
    *,
    calibration: Samples | bool | None = None,
    calibration_tokens: int = CALIBRATION_TOKENS,
    field: str | None = None,
    skip: Sequence[str] | None = None,
    device: str | None = None,
    force: bool = False,
    progress: bool = False,
) -> QuantizationReport:
    """What stays unquantized keeps the dtype that it is stored in."""
    place, config = parse_device(device), source.unquantized_config()
    if source.file("adapter_config.json"):
        raise ModelError(f"{source.name} holds an adapter; `nybble merge --quant` quantizes those")
    skeleton = source.skeleton(config)
    source.check_ignored_parts(skeleton)
    tokenizer = source.tokenizer_for(skeleton)
    with explained(f"quantize {source.name}"):
        if not (groups := select_weights(skeleton, skip, recipe).groups()):
            raise ModelError(
                f"{source.name} has no layer to quantize outside the skip list; "
                "--convolutions, --embeddings and --head add other kinds"
            )
        if recipe.has_budget:
            Budget(skeleton, groups, recipe)
        plan = plan_for(skeleton, recipe, calibration, tokenizer, calibration_tokens, field)
    is_unasked = recipe.method is None and calibration is None and not recipe.has_budget
    if is_unasked and not is_causal(skeleton):
        plan = dataclasses.replace(plan, is_unasked=True)  # it may need images beside the text
    inputs = [source.folder(), calibration if isinstance(calibration, str | os.PathLike) else None]
    with staged_folder(out, force, inputs) as folder:
        plan = _with_journal(plan, out, source, config.to_json_string(), skip)
        model, report = load_and_quantize(
            source, skeleton, plan, place, "auto", skip, folder.parent, progress
        )
        with explained(f"write {os.fspath(out)}"):
            export = prepare_export(model, report)
            save_model(model, tokenizer, folder, source, tensors=export.tensors)
            report = export.amended(report)
            write_record(folder, source.name, quant=report.quant, method=report.method)
    plan.journal.close()
    report = dataclasses.replace(report, notes=(*report.notes, *plan.journal.notes))
    if getattr(config, MERGED_MARK, False):
        note = "rounding may have undone the merged fine-tune; `nybble merge --quant` measures that"
        return dataclasses.replace(report, notes=(*report.notes, note))
    return report


def _with_journal(
    plan: Plan, out: str | os.PathLike[str], source: Source, *settings: object
) -> Plan:
    """Only calibrated runs are long enough for one."""
    if plan.batch is None:
        return plan
    run = plan.recipe, plan.batch.first.tolist(), *settings
    return dataclasses.replace(plan, journal=Journal.for_output(out, source.weight_files(), *run))
