"""The table of contents of a GGUF file, or of the parts that one was split into."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.errors import ModelError
from nybble.models.hub import files
from nybble.models.readers.gguf.blocks import FLOATS, TYPES

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


class Entry(NamedTuple):
    kind: str  # ggml's name for its type
    shape: tuple[int, ...]
    file: Path
    start: int
    size: int

    def rows(self) -> Tensor:
        """Return a row of bytes for each row. Mapped pages would stay resident beside a copy."""
        data = torch.empty(self.size, dtype=torch.uint8, device="cpu")
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            stream.readinto(data.numpy().data)
        return data.view(torch.Size(self.shape[:-1]).numel(), -1)

    def floats(self) -> Tensor:
        if self.kind in FLOATS:
            return self.rows().view(FLOATS[self.kind]).view(self.shape)
        import gguf

        values = gguf.dequantize(self.rows().numpy(), gguf.GGMLQuantizationType[self.kind])
        return torch.from_numpy(values).view(self.shape)


class Contents(NamedTuple):
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def parts_of(name: str) -> list[str]:
    """Return the names of all files of the model that the file `name` belongs to."""
    if not (match := _PART.search(name)):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{part + 1:05}-of-{count}.gguf" for part in range(int(count))]


def contents_of(file: Path, expands: bool = False) -> Contents:
    """Types that cannot stay packed are refused, unless the caller `expands` them to floats."""
    parts = [file.with_name(name) for name in parts_of(file.name)]
    if lacking := [part.name for part in parts if not part.is_file()]:
        raise ValueError(f"its part {lacking[0]} is missing")
    tables = list(map(table_of, parts))
    entries = {name: entry for table in tables for name, entry in table.entries.items()}
    for name, entry in entries.items():
        if entry.kind not in (*TYPES, *FLOATS) and not expands:
            raise ValueError(f"{name} is {entry.kind}, and nybble reads only {', '.join(TYPES)}")
        if not entry.size:
            raise ValueError(f"{name} is empty")
    return Contents(tables[0].metadata, entries)


def table_of(part: Path) -> Contents:
    return _read(part, part.stat().st_mtime_ns, part.stat().st_size)


@functools.lru_cache(maxsize=1)  # a large vocabulary takes seconds
def _read(file: Path, changed: int, size: int) -> Contents:
    try:
        from nybble.internals.gguf import BadTensor, Reader
    except ImportError as error:
        raise ModelError(f"GGUF files need nybble's `hf` extra: {error}") from error

    with file.open("rb") as stream:
        if (opening := stream.read(len(files.LFS_OPENING))) == files.LFS_OPENING.encode():
            raise ValueError(f"{file.name} {files.LFS_ADVICE}")
    if not opening.startswith(b"GGUF"):
        raise ValueError(f"{file.name} is not a GGUF file")
    try:
        reader = Reader(file)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except BadTensor:
        raise
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"cannot read the header of {file.name}: {error}") from error
    if reader.byte_order != "I":
        raise ValueError(f"{file.name} is for big-endian machines")
    entries = {
        x.name: Entry(
            x.tensor_type.name, (*x.shape.tolist()[::-1],), file, x.data_offset, x.n_bytes
        )
        for x in reader.tensors
    }
    return Contents(metadata, entries)
