"""Scoring several models on the same tokens, with one of them in memory at a time."""

import gc
import weakref

import torch
from torch import Tensor, nn

from nybble.models.annotations import Tokenizer
from nybble.models.calibrate import texts
from nybble.models.calibrate.documents import Documents
from nybble.models.evaluate.candidates import Candidate, check_vocabulary, load_candidate
from nybble.models.evaluate.evaluation import Evaluation, evaluate
from nybble.models.hub.sources import Source, explained


class Comparison:
    """The reference cuts the text into tokens; without one, the first model does."""

    def __init__(
        self, documents: Documents, limit: int, reference: Candidate | None, device: torch.device
    ) -> None:
        self._documents, self._limit, self._device = documents, limit, device
        self._reference = reference.model if reference else None
        self._modules = weakref.WeakSet[nn.Module]()
        self._tokens = None if reference is None else self._tokenized(reference)

    def _tokenized(self, by: Candidate) -> tuple[str, Tokenizer, list[Tensor]]:
        windows = texts.leading_windows(self._documents, by.tokenizer, by.model, self._limit)
        self.reading = self._documents.description(by.tokenizer)
        return by.source.name, by.tokenizer, windows

    def score(self, source: Source) -> Evaluation:
        if self._modules:  # of the last model, in a cycle of references
            gc.collect()
        candidate = load_candidate(source, self._device)
        self._modules.update(candidate.model.modules())
        name, tokenizer, windows = self._tokens = self._tokens or self._tokenized(candidate)
        check_vocabulary(candidate, name, tokenizer)
        with explained(f"evaluate {source.name}"):
            return evaluate(candidate.model, windows, self._reference, layers=False)
