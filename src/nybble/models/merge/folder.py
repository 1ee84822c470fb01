"""From a stored model and a stored adapter to a merged folder."""

import dataclasses
import os
from typing import Any, cast

import torch

from nybble.errors import ModelError
from nybble.internals.pytorch import HAS_LAZY_TENSORS
from nybble.models.annotations import AdaptedModel, Model
from nybble.models.calibrate.batches import CALIBRATION_TOKENS
from nybble.models.calibrate.documents import read_documents
from nybble.models.hub.adapters import Adapter
from nybble.models.hub.exporting import prepare_export
from nybble.models.hub.folders import save_model, staged_folder
from nybble.models.hub.loading import load_adapted, parse_device
from nybble.models.hub.record import write_record
from nybble.models.hub.sources import Source, explained
from nybble.models.merge.addition import check_mergeable
from nybble.models.merge.lora import merge_in_place
from nybble.models.merge.report import MergeReport
from nybble.models.quantize.journal import Journal
from nybble.models.quantize.recipe import Recipe


def merge_to_folder(
    base: str | None,
    adapter: str,
    out: str | os.PathLike[str],
    *,
    base_quant: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    drop_unused: bool = False,
    **options: Any,
) -> MergeReport:
    """`base` is by default the model that the adapter names. `options` are `merge_lora`'s.

    `base_quant` is a format, or "none" for the base as it is stored; by default the adapter's
    folder is asked.
    """
    place, stored = parse_device(device), Adapter(adapter, trust_remote_code)
    with explained(f"merge {adapter}"):
        check_mergeable(stored.config)
    if stored.config.layer_replication:
        raise ModelError(f"cannot merge {adapter}: it repeats layers, which no config.json can say")
    source = Source(base or stored.base_name(), trust_remote_code, drop_unused)
    is_half = source.config().dtype == torch.float16
    source.check_ignored_parts(source.skeleton(source.config()))
    options.setdefault("dtype", torch.float16 if is_half else torch.bfloat16)
    inputs = [source.folder(), stored.folder]
    tokens = options.get("calibration_tokens", CALIBRATION_TOKENS)
    for name in filter(options.get, ("text", "calibration")):  # fails before the model is loaded
        inputs.append(options[name])
        options[name] = read_documents(options[name], options.get("field"), tokens)
    recipe: Any = {None: "auto", "none": None}.get(base_quant, base_quant)
    recipe = Recipe(recipe, "absmax") if recipe not in ("auto", None) else recipe
    with staged_folder(out, force, inputs) as folder:
        (scratch := folder.with_name("base")).mkdir()
        (model, tokenizer, _), base_note = load_adapted(stored, source, recipe, place, scratch)
        files = [*source.weight_files(), *sorted(stored.folder.glob("adapter_*"))]
        journal = options["journal"] = Journal.for_output(
            out, files, base_note, source.config().to_json_string()
        )
        with explained(f"merge {adapter} into {source.name}"):
            merged, report = merge_in_place(
                cast(AdaptedModel, model), tokenizer=tokenizer, defers=HAS_LAZY_TENSORS, **options
            )
        with explained(f"write {os.fspath(out)}"):
            whole = cast(Model, merged)
            export = prepare_export(whole, report.quantization)
            save_model(whole, tokenizer, folder, source, Source(adapter), tensors=export.tensors)
            write_record(folder)
    journal.close()
    if report.quantization is not None:
        report = dataclasses.replace(report, quantization=export.amended(report.quantization))
    return dataclasses.replace(report, notes=(base_note, *report.notes, *journal.notes))
