"""Saving a model with deferred weights, one block at a time.

transformers saves each block to a file of its own, so that ties and stored names stay its business.
Those files are then joined as bytes, into the shards that it would have written.
"""

import collections
import contextlib
import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from nybble.models.annotations import Model
from nybble.models.hub.deferred import Deferred, values_of

SHARD_BYTES = 2 * 10**9
_BLOCK = re.compile(r".*?\.\d+\.|")
_COPIED_BYTES = 1 << 24  # at a time


def save_by_blocks(model: Model, tensors: dict[str, Tensor], folder: Path) -> None:
    """Like `save_pretrained` with `tensors` as its `state_dict`."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, _without_progress_bars():
        shards = [
            _join(pieces, Path(scratch, f"shard-{number}"))
            for number, pieces in enumerate(_pieces_by_shard(model, tensors, Path(scratch)))
        ]
        model.save_pretrained(folder, state_dict={})
        weight_map, size = {}, 0
        for number, shard in enumerate(shards, 1):
            part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            for key, (_, _, length, _) in _entries(shard).items():
                weight_map[key], size = f"model{part}.safetensors", size + length
            shard.replace(folder / f"model{part}.safetensors")
    if len(shards) > 1:
        totals = {"total_parameters": model.num_parameters(), "total_size": size}
        index = json.dumps({"metadata": totals, "weight_map": weight_map}, indent=2, sort_keys=True)
        (folder / "model.safetensors.index.json").write_text(index + "\n")


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    """transformers would draw one for each block."""
    from transformers import logging

    with contextlib.ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _pieces_by_shard(
    model: Model, tensors: dict[str, Tensor], scratch: Path
) -> Iterator[list[Path]]:
    """A shard is joined before the next is begun, so the disk holds only one of them twice."""
    pieces: list[Path] = []
    for number, block in enumerate(_blocks(tensors)):
        folder = scratch / str(number)
        model.save_pretrained(folder, state_dict={key: values_of(x) for key, x in block.items()})
        for piece in sorted(folder.glob("*.safetensors")):
            if pieces and sum(x.stat().st_size for x in (*pieces, piece)) > SHARD_BYTES:
                yield pieces
                pieces = []
            pieces.append(piece)
    yield pieces


def _blocks(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Tensors that share memory stay together, or each would be saved."""
    blocks: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    homes: dict[object, str] = {}
    for key, tensor in tensors.items():
        memory = key if isinstance(tensor, Deferred) else tensor.untyped_storage().data_ptr()
        blocks[homes.setdefault(memory, _BLOCK.findall(key)[0])][key] = tensor
    return list(blocks.values())


def _entries(file: Path) -> dict[str, tuple[Path, int, int, dict[str, Any]]]:
    """Return the file, start and length of each tensor, and what the header says of it."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        opening = stream.tell()
    header.pop("__metadata__", None)
    spans = {key: entry["data_offsets"] for key, entry in header.items()}
    return {key: (file, opening + a, b - a, header[key]) for key, (a, b) in spans.items()}


def _join(pieces: list[Path], out: Path) -> Path:
    entries = {key: entry for piece in pieces for key, entry in _entries(piece).items()}
    widths = {key: x[2] // (math.prod(x[3]["shape"]) or 1) for key, x in entries.items()}
    order = sorted(entries, key=lambda key: (-widths[key], key))  # which keeps each aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in order:
        _, _, length, entry = entries[key]
        header[key], end = entry | {"data_offsets": [end, end + length]}, end + length
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with out.open("wb") as joined:
        joined.write(len(text).to_bytes(8, "little") + text)
        for key in order:
            file, start, length, _ = entries[key]
            with file.open("rb") as stream:
                stream.seek(start)
                for done in range(0, length, _COPIED_BYTES):
                    joined.write(stream.read(min(_COPIED_BYTES, length - done)))
    for piece in pieces:
        piece.unlink()
    return out
