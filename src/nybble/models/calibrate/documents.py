"""Reading as many documents as a number of tokens needs, and saying what was read."""

import collections
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nybble.errors import ModelError
from nybble.models.annotations import Tokenizer
from nybble.models.calibrate.fields import Chat, Document, Tokens, document_of
from nybble.models.calibrate.records import Prose, read_records

CHARACTERS_A_TOKEN = 16  # a bound, so that no more of a large file is tokenized than is needed
_LEAST_KEPT = 1 << 23  # characters; a shorter text is not thinned out as it is read

TextSource = str | os.PathLike[str] | Iterable[Any]  # a file, or its records


class Documents(list[Document]):
    """Those that were kept, with counts of all that were read."""

    def __init__(self, origin: str) -> None:
        self.origin, self.is_whole, self.empty = origin, True, 0
        self.unused = ""  # the fields of a record in which no text was found
        self.fields: collections.Counter[tuple[str, ...]] = collections.Counter()

    def description(self, tokenizer: Tokenizer | None) -> str:
        if isinstance(self[0], Prose) and not self.fields:
            return f"read {self.origin} as plain text"
        count = f"{'' if self.is_whole else 'the first '}{self.fields.total():,}"
        fields = [
            " + ".join(names) + (f" ({number:,})" if len(self.fields) > 1 else "")
            for names, number in self.fields.most_common(5)
            if names
        ]
        facts = [f"field {', '.join(fields)}"] if fields else []
        chats = [document for document in self if isinstance(document, Chat)]
        if not chats:
            facts.append("token ids" if isinstance(self[0], Tokens) else "no chat template applied")
        elif tokenizer is None or tokenizer.chat_template is None:
            facts.append("no chat template applied, as the model has none")
        else:
            facts.append("chat template applied")
        if any(chat.lost_parts for chat in chats):
            facts.append("parts other than text left out")
        if self.empty:
            facts.append(f"{self.empty:,} records without text left out")
        return f"read {count} records of {self.origin}: {'; '.join(facts)}"


def read_documents(
    source: TextSource, field: str | None = None, tokens: int | None = None, leading: bool = False
) -> Documents:
    """Return the documents of a file, or of the records given; at least one.

    Args:
        field: the field of a record to take, or several with commas between them.
        tokens: keep about as much as gives this many, from all over the source.
        leading: keep the start of the source instead, and read no further.
    """
    if isinstance(source, Documents):
        return source
    if isinstance(source, str | os.PathLike):
        kept, records = Documents(os.fspath(source)), read_records(Path(source))
    else:
        kept, records = Documents("the given list"), iter(source)
    enough = float("inf") if tokens is None else (tokens + 1) * CHARACTERS_A_TOKEN
    size, step = 0, 1
    for number, document in enumerate(_documents(records, field, kept)):
        if number % step == 0:
            kept.append(document)
            size += _size(document)
        if leading and size > enough:
            kept.is_whole = False
            break
        if size > max(_LEAST_KEPT, 4 * enough) and len(kept) > 1:
            del kept[1::2]
            size, step = sum(map(_size, kept)), 2 * step
    if not any(isinstance(document, Tokens) or plain(document).strip() for document in kept):
        advice = f"; give --field if one of its fields does ({kept.unused})" if kept.unused else ""
        raise ModelError(f"{kept.origin} holds no text{advice}")
    if len({isinstance(document, Tokens) for document in kept}) > 1:
        raise ModelError(f"{kept.origin} mixes token ids and text; give --field")
    return kept


def _documents(records: Iterator[Any], field: str | None, counts: Documents) -> Iterator[Document]:
    for number, record in enumerate(_unwrapped(records, field), 1):
        if isinstance(record, Prose):
            if field is not None:
                raise ModelError(f"{counts.origin} is plain text, and has no field {field!r}")
            yield record
            continue
        try:
            document, names = document_of(record, field)
        except ValueError as error:
            raise ModelError(f"record {number} of {counts.origin}: {error}") from error
        if document and (isinstance(document, Tokens) or plain(document).strip()):
            counts.fields[names] += 1
            yield document
        else:
            counts.empty += 1
            counts.unused = ", ".join(map(str, record))[:300] if isinstance(record, dict) else ""


def _unwrapped(records: Iterator[Any], field: str | None) -> Iterator[Any]:
    """A JSON file may be one object around its records, as in {"data": [...]}."""
    for record in records:
        values = record.values() if isinstance(record, dict) else ()
        lists = [x for x in values if isinstance(x, list) and x and isinstance(x[0], dict)]
        is_wrapper = len(lists) == 1 and any(
            record.get(name) is lists[0]
            for name in ("data", "train", "rows", "records", "examples")
        )
        yield from (
            lists[0] if is_wrapper and not {"role", "from"} & lists[0][0].keys() else [record]
        )


def plain(document: Document) -> str:
    if isinstance(document, str):
        return document
    return "\n".join(filter(None, (message["content"] for message in document)))  # type: ignore[index]


def _size(document: Document) -> int:
    is_tokens = isinstance(document, Tokens)
    return len(document) * CHARACTERS_A_TOKEN if is_tokens else len(plain(document))
