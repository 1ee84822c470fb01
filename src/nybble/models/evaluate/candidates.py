"""Loading the models that are to be scored."""

import dataclasses
from typing import NamedTuple

import torch

from nybble.errors import ModelError
from nybble.models.annotations import Model, Tokenizer
from nybble.models.hub.loading import load
from nybble.models.hub.sources import Source
from nybble.models.readers.gguf.blocks import FLOATS, TYPES
from nybble.models.readers.gguf.source import GgufSource


class Candidate(NamedTuple):
    source: Source
    model: Model
    tokenizer: Tokenizer


def for_scoring(source: Source) -> Source:
    """A score needs no packed weights, so any type of llama.cpp's will do."""
    return dataclasses.replace(source, expands=True)


def load_candidate(source: Source, device: torch.device) -> Candidate:
    source = for_scoring(source)
    source.config()  # refuses an adapter, which has no size to show
    (model, tokenizer, _), _ = load(source, None, device, causal=True)
    assert tokenizer is not None  # as the model takes text
    return Candidate(source, model, tokenizer)


def expanded_types(source: Source) -> list[str]:
    """Return the types of a GGUF file that are scored as floats."""
    entries = source.contents().entries.values() if isinstance(source, GgufSource) else ()
    return sorted({entry.kind for entry in entries} - {*TYPES, *FLOATS})


def check_vocabulary(candidate: Candidate, name: str, tokenizer: Tokenizer) -> None:
    """Raise unless `candidate` has the tokens of the model `name`."""
    own, wanted = candidate.tokenizer.get_vocab(), tokenizer.get_vocab()
    # llama.cpp makes up a token for each spare row of the embeddings.
    is_padded = isinstance(candidate.source, GgufSource) and wanted.items() <= own.items()
    if own != wanted and not is_padded:
        raise ModelError(f"{name} has another vocabulary than {candidate.source.name}")
