"""Reading text files, and cutting text into windows of tokens."""

import contextlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import ModelError
from nybble.models.annotations import Tokenizer
from nybble.models.hub.sources import explained

# Model-written text on many subjects. The two have nothing in common.
CALIBRATION_TEXT = Path(__file__).with_name("samples") / "calibration.txt"
EVALUATION_TEXT = CALIBRATION_TEXT.with_name("evaluation.txt")

WINDOW = 512  # tokens
_CHARACTERS_A_TOKEN = 16  # a bound, so that no more of a large file is tokenized than is needed
_TEXT_FIELDS = ("text", "content")
_CHAT_FIELDS = ("messages", "conversations")

Document = str | list[dict[str, Any]]  # text, or the messages of a chat
TextSource = str | os.PathLike[str] | Iterable[Document]  # a file, or documents


def read_documents(source: TextSource) -> list[Document]:
    """Return the documents of a plain text or JSON Lines file, or those given; at least one."""
    if isinstance(source, str | os.PathLike):
        documents, origin = _parse(_read(source), Path(source)), os.fspath(source)
    else:
        documents, origin = map(_document, source), "the list of documents"
    found = [document for document in documents if _plain(document).strip()]
    if not found:
        raise ModelError(f"{origin} holds no text")
    return found


def _read(path: str | os.PathLike[str]) -> str:
    name = os.fspath(path)
    try:
        data = Path(path).read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ModelError(f"cannot read the file {name[:200]!r}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{name} is not UTF-8 or UTF-16 text; save it as UTF-8") from error
    if "\0" in text:
        raise ModelError(f"{name} is not a text file: it holds NUL characters")
    return text.replace("\ufeff", "")  # files that were joined keep their byte order marks


def _parse(text: str, path: Path) -> Iterator[Document]:
    # Not `splitlines`, which also splits at separators that JSON allows within a string.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if is_json and (whole := _json_or_none(text)) is not None:
        yield from map(_document, whole if isinstance(whole, list) else [whole])
    elif is_json or (lines and isinstance(_json_or_none(lines[0][1]), dict)):
        for number, line in lines:
            try:
                yield _document(json.loads(line))
            except json.JSONDecodeError as error:
                raise ModelError(f"line {number} of {path} is not JSON: {error.msg}") from error
    else:
        yield text.strip()


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return None


def _document(record: Any) -> Document:
    """Take a record's chat or text; of any other record, such as a question and answer, all."""
    if isinstance(record, dict):
        for field in (*_CHAT_FIELDS, *_TEXT_FIELDS):
            if field in record:
                return _document(record[field])
    if isinstance(record, list) and all(isinstance(item, dict) for item in record):
        return record
    return _plain(record)


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "id", "type")]
    if isinstance(value, list):
        return "\n".join(filter(None, map(_plain, value)))
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""


def _rendered(document: Document, tokenizer: Tokenizer) -> str:
    is_chat = not isinstance(document, str) and all(
        "role" in message and isinstance(message.get("content"), str) for message in document
    )
    if not is_chat or tokenizer.chat_template is None:
        return _plain(document)
    with explained("apply the model's chat template to a conversation"):
        return _plain(tokenizer.apply_chat_template(document, tokenize=False))  # type: ignore[arg-type]


def window_length(model: nn.Module) -> int:
    config = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()  # type: ignore[union-attr]
    context = getattr(config, "max_position_embeddings", None) or 0
    return min(WINDOW, context) if context > 0 else WINDOW


def check_vocabulary(tokens: Tensor, model: nn.Module) -> None:
    with contextlib.suppress(NotImplementedError):  # not a model with one table of tokens
        table = getattr(model, "get_input_embeddings", lambda: None)()
        size = getattr(table, "num_embeddings", None)
        if size and (largest := int(tokens.max())) >= size:
            raise ModelError(f"the tokenizer gives token {largest}, but the model has {size}")


def _tokenize(text: str, tokenizer: Tokenizer, model: nn.Module) -> tuple[Tensor, Tensor]:
    """Return what the tokenizer puts before any text, if anything, and the tokens of `text`."""
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(tokens) < 2:
        raise ModelError(
            "the text gives under two tokens; is it too short, or the tokenizer missing?"
        )
    check_vocabulary(tokens, model)
    opening = tokenizer("a")["input_ids"][:1]
    has_opening = opening != tokenizer("a", add_special_tokens=False)["input_ids"][:1]
    return tokens.new_tensor(opening if has_opening else []), tokens


def spread_windows(tokens: Tensor, length: int, limit: int) -> Tensor:
    """Return [windows, length] of about `limit` tokens at most, taken evenly from all `tokens`."""
    length = min(length, len(tokens), limit)
    count = min(-(-len(tokens) // length), limit // length)
    starts = torch.linspace(0, len(tokens) - length, count, dtype=torch.float64).long()
    return tokens[starts[:, None] + torch.arange(length)]


def sample_windows(
    documents: list[Document], tokenizer: Tokenizer, model: nn.Module, limit: int
) -> Tensor:
    """Return [windows, length] of about `limit` tokens at most, from all over the documents."""
    length = window_length(model)
    documents = documents[:: max(1, len(documents) // limit)]
    text = "\n\n".join(_rendered(document, tokenizer) for document in documents)
    span, spans = length * _CHARACTERS_A_TOKEN, -(-limit // length)
    if (stride := len(text) // spans) > span:
        text = "\n\n".join(text[start : start + span] for start in range(0, spans * stride, stride))
    opening, tokens = _tokenize(text, tokenizer, model)
    windows = spread_windows(tokens, length - len(opening), limit)
    return torch.cat([opening.expand(len(windows), -1), windows], dim=1)


def leading_windows(
    documents: list[Document], tokenizer: Tokenizer, model: nn.Module, limit: int
) -> list[Tensor]:
    """Return the first `limit` tokens in windows of [1, length]; the last may be shorter."""
    text = "\n\n".join(_rendered(document, tokenizer) for document in documents[:limit])
    opening, tokens = _tokenize(text[: (limit + 1) * _CHARACTERS_A_TOKEN], tokenizer, model)
    pieces = tokens[: max(limit, 2)].split(window_length(model) - len(opening))
    return [torch.cat([opening, piece])[None] for piece in pieces if len(piece) > 1]
