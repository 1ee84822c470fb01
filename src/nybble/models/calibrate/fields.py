"""What a record of a data set holds: a text, a chat or token ids."""

import json
import re
from collections.abc import Mapping
from typing import Any

# The shapes that datasets and TRL use; the first that a record fills is taken. A field that ends
# in "?" may be missing.
_SHAPES = [
    shape.split()
    for shape in (
        *(f"system? {name}" for name in ("messages", "conversations", "conversation")),
        "text",
        "content",
        *(f"prompt {name}" for name in ("completion", "completions", "response", "answer")),
        "prompt? chosen",
        *(f"system? instruction input? context? {name}" for name in ("output", "response")),
        *(f"context? question {name}" for name in ("answer", "response")),
        "input output",
        "input_ids",
    )
]
_NOT_PROSE = re.compile(r"(.*_)?(id|idx|index|url|source|label|type|role|from|date|lang|split)")
_NUMBER = re.compile(r"[-+\d.,\s]*")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's


class Chat(list[dict[str, Any]]):
    """Messages, each with a role and a text as its content."""

    tools: Any = None
    lost_parts = 0  # such as images


class Tokens(list[int]):
    """The ids of a text that is tokenized already."""


Document = str | list[dict[str, Any]] | Tokens


def document_of(record: Any, field: str | None) -> tuple[Document, tuple[str, ...]]:
    """Return what `record` holds, which may be empty, and the fields that it came from."""
    if not isinstance(record, Mapping):
        if field is not None:
            raise ValueError(f"it has no fields, so none called {field!r}")
        return _value(record, "it"), ()
    names = _chosen_fields(record) if field is None else [x.strip() for x in field.split(",")]
    parts = [_value(_look_up(record, name), name) for name in names]
    document = _joined([part for part in parts if part], [name.lower() for name in names])
    if isinstance(document, Chat) and (tools := record.get("tools")):
        document.tools = json.loads(tools) if isinstance(tools, str) else tools
    if isinstance(document, Tokens) and (mask := _value(record.get("attention_mask"), "_mask")):
        document = Tokens(token for token, is_real in zip(document, mask, strict=True) if is_real)
    return document, tuple(names)


def _chosen_fields(record: Mapping[str, Any]) -> list[str]:
    filled = {str(key).lower(): key for key, value in record.items() if _is_filled(value)}
    for shape in _SHAPES:
        if all(name in filled or name.endswith("?") for name in shape):
            if shape == ["text"] and "content" in filled:
                raise _ambiguous(record)
            return [filled[name.rstrip("?")] for name in shape if name.rstrip("?") in filled]
    others = [
        key
        for name, key in filled.items()
        if not _NOT_PROSE.fullmatch(name) and not _NUMBER.fullmatch(str(record[key])[:100])
    ]
    keys = {str(key).lower() for key in record}
    if not others or keys & {"text", "content"}:
        return []  # a row whose text is empty
    # A list of numbers under an unknown name may be labels.
    if len(others) == 1 and not isinstance(_value(record[others[0]], others[0]), Tokens):
        return others
    raise _ambiguous(record)


def _ambiguous(record: Mapping[str, Any]) -> ValueError:
    names = ", ".join(map(str, record))[:300]
    return ValueError(f"cannot tell which of its fields hold the text ({names}); give --field")


def _is_filled(value: Any) -> bool:
    return bool(
        value.strip() if isinstance(value, str) else isinstance(value, list | dict) and value
    )


def _look_up(record: Mapping[str, Any], name: str) -> Any:
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    if not isinstance(record.get(outer), Mapping):
        raise ValueError(f"it has no field {name!r}, only {', '.join(map(str, record))[:300]}")
    return _look_up(record[outer], inner)


def _value(value: Any, name: str) -> Document:
    if (
        isinstance(value, str)
        and value.startswith("[")
        and re.search("messages|conv|_ids|_mask", name)
    ):
        try:
            value = json.loads(value)  # as in a CSV file
        except json.JSONDecodeError as error:
            raise ValueError(f"{name} is a list, but not in JSON; save the data as JSON") from error
    if value is None or isinstance(value, str):
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return (value or "").encode(errors="replace").decode()
    if isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):
            return _value("\n".join(value), "")
        if all(type(item) is int and item >= 0 for item in value):
            return Tokens(value)
        if all(isinstance(item, Mapping) and {"role", "from"} & item.keys() for item in value):
            return _chat(value)
    if isinstance(value, int | float):
        return str(value)
    raise ValueError(f"{name} is not a text, a chat or token ids; give --field")


def _chat(messages: Any) -> Chat:
    chat = Chat()
    for given in messages:
        message = {key: value for key, value in given.items() if value is not None}  # as in Parquet
        role = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
        if not {"content", "value", "text", "tool_calls"} & given.keys():
            raise ValueError(f"a message has no content, only {', '.join(given)}")
        content = message.pop("content", None) or message.pop("value", None) or message.get("text")
        if isinstance(content, list):
            texts = [x.get("text") if isinstance(x, Mapping) else x for x in content]
            chat.lost_parts += texts.count(None)
            content = [text for text in texts if text]
        chat.append(
            {"role": _ROLES.get(role, role), "content": _value(content, "content"), **message}
        )
    return chat


def _joined(parts: list[Any], names: list[str]) -> Document:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, str) for part in parts):
        # TRL's completions continue their prompts.
        return ("" if names[-1:] in (["completion"], ["chosen"]) else "\n").join(parts)
    if any(isinstance(part, Tokens) for part in parts):
        raise ValueError("token ids cannot be joined to other fields")
    roles = ["system" if names[0] == "system" else "user", *["assistant"] * (len(parts) - 1)]
    chat = Chat()
    for part, role in zip(parts, roles, strict=True):
        messages = [{"role": role, "content": part}] if isinstance(part, str) else part
        if messages[: len(chat)] == chat or messages[1:2] == chat:  # it repeats the prompt
            chat.clear()
        chat += messages
        chat.lost_parts += getattr(part, "lost_parts", 0)
    return chat
