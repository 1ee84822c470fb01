"""The records of a data file, one at a time, so that memory does not grow with the file."""

import csv
import importlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from nybble.errors import ModelError
from nybble.models.hub.files import LFS_ADVICE, LFS_OPENING
from nybble.models.hub.sources import explained

_PIECE = 1 << 18  # characters
_ROWS = 64  # of a table, which become Python objects at a time
_JSON = (".json", ".jsonl", ".ndjson")
_SHARDS = (".parquet", ".arrow", ".jsonl")
_SEPARATORS = re.compile(r"[\s,]*")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": None}  # with their modules


class Prose(str):
    """A piece of a plain text file. It continues the piece before it."""


def read_records(path: Path) -> Iterator[Any]:
    """A folder gives the records of its data files. The file is read once, so it may be a pipe."""
    with explained(f"read the file {str(path)[:200]!r}"):
        try:
            for file in _files_in(path) if path.is_dir() else [path]:
                is_table = file.suffix.lower() in (".parquet", ".arrow")
                yield from _table(file) if is_table else _text_file(file)
        except UnicodeError as error:
            raise ModelError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error


def _files_in(folder: Path) -> list[Path]:
    # datasets keeps the results of `map` beside the data.
    files = [x for x in sorted(folder.iterdir()) if not x.name.startswith(("cache-", "."))]
    if not (shards := [file for file in files if set(file.suffixes) & set(_SHARDS)]):
        inner = ", ".join(file.name for file in files if file.is_dir())
        advice = f"; name one of its folders: {inner}" if inner else ""
        raise ModelError(f"the folder {folder} has no Parquet, Arrow or JSON Lines file{advice}")
    return shards


def _pyarrow() -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ModelError("this kind of file needs pyarrow: pip install pyarrow") from error
    return pyarrow


def _table(path: Path) -> Iterator[dict[str, Any]]:
    arrow = _pyarrow()
    with path.open("rb") as file:
        if (opening := file.peek()).startswith(LFS_OPENING.encode()):
            raise ModelError(f"{path} {LFS_ADVICE}")
        if path.suffix.lower() == ".parquet":
            table = arrow.parquet.ParquetFile(file, buffer_size=_PIECE, pre_buffer=False)
            batches = table.iter_batches(_ROWS, use_threads=False)
        elif opening.startswith(b"ARROW1"):
            table = arrow.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(file)  # as `datasets` saves them
        for batch in batches:
            for start in range(0, len(batch), _ROWS):
                yield from batch.slice(start, _ROWS).to_pylist()


def _opened(path: Path) -> io.BufferedReader:
    if (suffix := path.suffix.lower()) not in _COMPRESSIONS:
        return path.open("rb")
    module = _COMPRESSIONS[suffix]  # which a Python may have been built without
    opener = importlib.import_module(module).open if module else _pyarrow().input_stream
    return io.BufferedReader(opener(path))


def _text_file(path: Path) -> Iterator[Any]:
    kind = Path(path.stem if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()
    with _opened(path) as data:
        if b"\0\0" in data.peek()[:8] and json.detect_encoding(data.peek()) == "utf-8":
            raise ModelError(f"{path} is not a text file; does its name lack an ending?")
        with io.TextIOWrapper(data, json.detect_encoding(data.peek())) as file:
            head = _piece(file).lstrip(" ")
            if head.startswith(LFS_OPENING):
                raise ModelError(f"{path} {LFS_ADVICE}")
            if kind in (".csv", ".tsv"):
                yield from _rows(_lines(head, file), kind, path)
            elif kind in _JSON or head.lstrip().startswith("{"):
                yield from _json_or_prose(head, file, kind in _JSON, path)
            else:
                yield from _prose(head, file)


def _piece(file: TextIO) -> str:
    if "\0" in (text := file.read(_PIECE)):
        raise ValueError("it is not a text file, as it holds NUL characters")
    return text.replace("\ufeff", "")  # files that were joined keep their byte order marks


def _lines(head: str, file: TextIO) -> Iterator[str]:
    lines = itertools.chain(io.StringIO(head + file.readline()), file)
    return (line.lstrip("\ufeff") for line in lines)


def _prose(head: str, file: TextIO) -> Iterator[Prose]:
    piece = head.lstrip()
    while following := _piece(file):
        yield Prose(piece)
        piece = following
    yield Prose(piece.rstrip())


def _rows(lines: Iterator[str], kind: str, path: Path) -> Iterator[dict[str, str]]:
    numbered = itertools.dropwhile(lambda item: not item[1].strip(",;\t \n"), enumerate(lines))
    skipped, header = next(numbered, (0, ""))
    delimiter = max("\t,;" if kind == ".tsv" else ",;\t|", key=header.count)
    csv.field_size_limit(2**31 - 1)
    rows = csv.reader(
        itertools.chain([header], lines), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    try:
        names = [name.strip() for name in next(rows, ())]
        if len(set(filter(None, names))) < len(list(filter(None, names))):
            raise csv.Error("two columns have the same name")
        for row in (row for row in rows if "".join(row).strip()):
            # The first column may be an index without a name, as pandas writes it.
            cells = list(itertools.zip_longest(names, row, fillvalue=""))
            if any(cell.strip() and not name for name, cell in cells[1:]):
                raise csv.Error("a cell has no column name; the first line must name the columns")
            yield {name: cell for name, cell in cells if name}
    except csv.Error as error:
        raise ModelError(f"line {skipped + rows.line_num} of {path}: {error}") from error


def _json_or_prose(head: str, file: TextIO, is_json: bool, path: Path) -> Iterator[Any]:
    if head.lstrip().startswith("{"):
        head += file.readline()  # a record may be longer than a piece
    first, _, rest = head.lstrip().partition("\n")
    is_lines = _is_json(first)
    if first.startswith("[") and not (is_lines and rest.strip()):
        yield from _array(head.lstrip()[1:], file, path)
    elif not is_lines and not is_json:
        yield from _prose(head, file)
    elif not is_lines and first.strip() == "{":  # one indented object
        yield json.loads(head + file.read())
    elif not is_lines and _is_json(head):
        yield json.loads(head)
    else:
        yield from _json_lines(_lines(head, file), path)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError:
        return False
    return True


def _json_lines(lines: Iterable[str], path: Path) -> Iterator[Any]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ModelError(f"line {number} of {path} is not JSON: {error.msg}") from error


def _array(text: str, file: TextIO, path: Path) -> Iterator[Any]:
    """Yield the items of a JSON array, of which `text` is the start, without its bracket."""
    decode, at, count = json.JSONDecoder().raw_decode, 0, 0
    while True:
        at = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]", at):
            break
        try:
            item, at = decode(text, at)
        except json.JSONDecodeError as error:
            if not (more := file.read(max(_PIECE, len(text) - at))):
                raise ModelError(f"item {count + 1} of {path} is not JSON: {error.msg}") from error
            text, at = text[at:] + more, 0
        else:
            count += 1
            yield item
    if (text[at + 1 :] + _piece(file)).strip():
        raise ModelError(f"{path} is not JSON: more follows its array")
