"""Turning tokens into pieces of text while they are made."""

import queue
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor

from nybble.models.annotations import Tokenizer


class Piece(NamedTuple):
    """New text of the answer to the prompt at `row`."""

    row: int
    text: str


class Answer:
    """Holds back text that may be half a character, or the start of a text in `stops`."""

    def __init__(self, tokenizer: Tokenizer, ends: list[int], stops: list[str]) -> None:
        self._tokenizer, self._ends, self._stops = tokenizer, ends, stops
        # A token's text depends on the one before it, so the last decoded ones stay as context.
        self._context: list[int] = []
        self._tokens: list[int] = []
        self._held, self.is_done = "", False

    def add(self, token: int | None) -> str:
        """Return the text that is now certain. None marks the end."""
        if self.is_done:
            return ""
        self.is_done = token is None or token in self._ends
        self._tokens += [] if token is None or self.is_done else [token]
        before, after = map(self._decoded, (self._context, self._context + self._tokens))
        if self.is_done or (len(after) > len(before) and not after.endswith("\ufffd")):
            self._held += after[len(before) :]
            self._context, self._tokens = self._tokens, []

        text, certain = self._held, len(self._held)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            certain, self.is_done = min(found), True
        elif not self.is_done:
            begun = (at for at in range(certain) for x in self._stops if x.startswith(text[at:]))
            certain = next(begun, certain)
        self._held = text[certain:]
        return text[:certain]

    def _decoded(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))


class Reader:
    """A streamer for transformers' `generate`, with a stop rule, that another thread reads."""

    def __init__(self, answers: list[Answer]) -> None:
        self._all, self.is_closed = answers, False
        self._queue: queue.SimpleQueue[Piece | None] = queue.SimpleQueue()

    def begin(self, rows: list[int]) -> None:
        """The next call of `generate` answers these prompts."""
        self._answers, self._has_prompts = {row: self._all[row] for row in rows}, False

    def put(self, tokens: Tensor) -> None:
        if self._has_prompts:
            self._add(tokens.flatten().tolist())
        self._has_prompts = True

    def end(self) -> None:
        self._add([None] * len(self._answers))

    def _add(self, tokens: list[int | None]) -> None:
        for (row, answer), token in zip(self._answers.items(), tokens, strict=True):
            if text := answer.add(token):
                self._queue.put(Piece(row, text))

    def is_done(self, *_: object, **__: object) -> bool:
        return self.is_closed or all(answer.is_done for answer in self._answers.values())

    def pieces(self, work: Callable[[], None]) -> Generator[Piece, None, None]:
        with ThreadPoolExecutor(1) as worker:
            result = worker.submit(work)
            result.add_done_callback(lambda _: self._queue.put(None))
            try:
                yield from iter(self._queue.get, None)
            finally:
                self.is_closed = True
            result.result()
