"""The first versions of AutoGPTQ and AutoAWQ kept their settings in a file beside config.json."""

import json
from pathlib import Path
from typing import Any

FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_NEWER_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


def settings_in(file: Path) -> dict[str, Any]:
    """Return those settings as a `quantization_config`."""
    try:
        entries = json.loads(file.read_bytes()).items()
    except (ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{file.name} is damaged; download or copy it again") from error
    renamed = {_NEWER_NAMES.get(key, key): value for key, value in entries}
    return {"quant_method": FILES[file.name]} | renamed


def weight_names(settings: dict[str, Any]) -> list[str]:
    """Return what AutoGPTQ may have called the file of weights."""
    if settings.get("quant_method") != "gptq":
        return []
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    stems = settings.get("model_file_base_name") or usual, usual
    return [Path(f"{stem}.{ending}").name for stem in stems for ending in ("safetensors", "bin")]
