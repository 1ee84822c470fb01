"""From a stored model to a quantized folder."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from nybble.errors import ModelError
from nybble.models.calibrate.batches import CALIBRATION_TOKENS, Samples
from nybble.models.hub.folders import save_model, staged_folder
from nybble.models.hub.loading import parse_device
from nybble.models.hub.sources import Source, explained
from nybble.models.hub.streaming import load_and_quantize
from nybble.models.quantize.plan import plan_for
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import QuantizationReport
from nybble.models.quantize.selection import select_weights

RECORD = "nybble.json"  # how the folder was made


def quantize_to_folder(
    source: Source,
    out: str | os.PathLike[str],
    recipe: Recipe,
    *,
    calibration: Samples | bool | None = None,
    calibration_tokens: int = CALIBRATION_TOKENS,
    skip: Sequence[str] | None = None,
    device: str | None = None,
    force: bool = False,
    progress: bool = False,
) -> QuantizationReport:
    """What stays unquantized keeps the dtype that it is stored in."""
    place, config = parse_device(device), source.unquantized_config()
    skeleton, tokenizer = source.skeleton(config), source.tokenizer()
    with explained(f"quantize {source.name}"):
        if not select_weights(skeleton, skip, recipe).targets:
            raise ModelError(f"{source.name} has no layer to quantize outside the skip list")
        plan = plan_for(skeleton, recipe, calibration, tokenizer, calibration_tokens)
    inputs = [source.name, calibration if isinstance(calibration, str | os.PathLike) else None]
    with staged_folder(out, force, inputs) as folder:
        model, report = load_and_quantize(
            source, skeleton, plan, place, "auto", skip, folder.parent, progress
        )
        name = os.path.abspath(source.name) if os.path.isdir(source.name) else source.name
        record = {"source": name, "quant": report.quant, "method": report.method}
        with explained(f"write {os.fspath(out)}"):
            save_model(model, tokenizer, folder)
            (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n")
    return report


def recorded_source(name: str) -> str | None:
    """Return the model that `nybble quantize` made the folder `name` from."""
    try:
        record = json.loads(Path(name, RECORD).read_bytes())
    except (OSError, ValueError):
        return None
    return str(record["source"]) if isinstance(record, dict) and "source" in record else None
