"""nybble.json, which says how a folder was made. People publish it, so it holds no local path."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from nybble.errors import ModelError

RECORD = "nybble.json"


def write_record(folder: Path, source: str | None = None, **facts: str) -> None:
    """The path of a local `source` stays in this machine's cache, under a key in the record."""
    if source is not None and os.path.isdir(source):
        path = os.path.abspath(source)
        key = hashlib.sha256(os.fsencode(path)).hexdigest()
        facts |= {"source_folder": os.path.basename(path), "source_key": key}
        with contextlib.suppress(OSError):  # `nybble eval` then asks for the reference
            _cached(key).write_bytes(os.fsencode(path))
    elif source is not None:
        facts["source"] = source
    files = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*"))
    (folder / RECORD).write_text(json.dumps(facts | {"files": files}, indent=2) + "\n")


def read_record(folder: str | Path) -> dict[str, Any]:
    try:
        record = json.loads(Path(folder, RECORD).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def recorded_source(name: str) -> str | None:
    """Return the model that `nybble quantize` made the folder `name` from."""
    record = read_record(name)
    if not (key := str(record.get("source_key", ""))).isalnum():
        return str(record["source"]) if "source" in record else None
    try:
        return os.fsdecode(_cached(key).read_bytes())
    except OSError:
        folder = record.get("source_folder")
        raise ModelError(f"{name} was made from a folder {folder!r} on another machine") from None


def _cached(key: str) -> Path:
    from huggingface_hub import cached_assets_path

    return cached_assets_path("nybble", "sources") / key
