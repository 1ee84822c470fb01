"""Cutting text into windows of tokens."""

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import ModelError
from nybble.models.annotations import Tokenizer
from nybble.models.calibrate.documents import CHARACTERS_A_TOKEN, plain
from nybble.models.calibrate.documents import read_documents as read_documents
from nybble.models.calibrate.fields import Document, Tokens
from nybble.models.calibrate.records import Prose
from nybble.models.hub.sources import explained

# Model-written text on many subjects. The two have nothing in common.
CALIBRATION_TEXT = Path(__file__).with_name("samples") / "calibration.txt"
EVALUATION_TEXT = CALIBRATION_TEXT.with_name("evaluation.txt")

WINDOW = 512  # tokens


def _rendered(document: Document, tokenizer: Tokenizer) -> str:
    if isinstance(document, str) or tokenizer.chat_template is None:
        return plain(document)
    tools = getattr(document, "tools", None)
    with explained("apply the model's chat template to a conversation"):
        return str(tokenizer.apply_chat_template(document, tools, tokenize=False))  # type: ignore[arg-type]


def _joined(documents: list[Document], tokenizer: Tokenizer) -> str:
    first, *others = (_rendered(document, tokenizer) for document in documents)
    return first + "".join(text if isinstance(text, Prose) else f"\n\n{text}" for text in others)


def context_of(model: nn.Module) -> int:
    """Return how many tokens the model can read, or 0 if it does not say."""
    config = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()  # type: ignore[union-attr]
    return max(getattr(config, "max_position_embeddings", None) or 0, 0)


def window_length(model: nn.Module) -> int:
    return min(WINDOW, context_of(model) or WINDOW)


def check_vocabulary(tokens: Tensor, model: nn.Module) -> None:
    with contextlib.suppress(NotImplementedError):  # not a model with one table of tokens
        table = getattr(model, "get_input_embeddings", lambda: None)()
        size = getattr(table, "num_embeddings", None)
        if size and (largest := int(tokens.max())) >= size:
            raise ModelError(f"the tokenizer gives token {largest}, but the model has {size}")


def _tokenize(
    documents: list[Document], tokenizer: Tokenizer, model: nn.Module, cut: Callable[[str], str]
) -> tuple[Tensor, Tensor]:
    """Return what the tokenizer puts before any text, if anything, and the documents' tokens."""
    opening = tokenizer("a")["input_ids"][:1]
    if opening == tokenizer("a", add_special_tokens=False)["input_ids"][:1]:
        opening = []
    if isinstance(documents[0], Tokens):
        ids: Any = list(itertools.chain.from_iterable(documents))
        ids = ids[len(opening) :] if ids[:1] == opening else ids
    else:
        text = cut(_joined(documents, tokenizer))
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < 2:
        raise ModelError(
            "the text gives under two tokens; is it too short, or the tokenizer missing?"
        )
    check_vocabulary(tokens := torch.tensor(ids), model)
    return tokens.new_tensor(opening), tokens


def all_tokens(documents: list[Document], tokenizer: Tokenizer, model: nn.Module) -> Tensor:
    """Return the tokens of all documents, end to end."""
    return torch.cat(_tokenize(documents, tokenizer, model, lambda text: text))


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
    span, spans = length * CHARACTERS_A_TOKEN, -(-limit // length)

    def cut(text: str) -> str:
        if (stride := len(text) // spans) <= span:
            return text
        return "\n\n".join(text[start : start + span] for start in range(0, spans * stride, stride))

    opening, tokens = _tokenize(
        documents[:: max(1, len(documents) // limit)], tokenizer, model, cut
    )
    windows = spread_windows(tokens, length - len(opening), limit)
    return torch.cat([opening.expand(len(windows), -1), windows], dim=1)


def leading_windows(
    documents: list[Document], tokenizer: Tokenizer, model: nn.Module, limit: int
) -> list[Tensor]:
    """Return the first `limit` tokens in windows of [1, length]; the last may be shorter."""
    enough = (limit + 1) * CHARACTERS_A_TOKEN
    opening, tokens = _tokenize(documents[:limit], tokenizer, model, lambda text: text[:enough])
    pieces = tokens[: max(limit, 2)].split(window_length(model) - len(opening))
    return [torch.cat([opening, piece])[None] for piece in pieces if len(piece) > 1]
