"""The keys and values of the tokens that a model has read."""

import itertools
import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.errors import ModelError
from nybble.formats.layouts import round_up
from nybble.models.quantize.report import format_bytes

_GRAIN = 256  # places; a kept cache seldom has to grow


class CacheTooLarge(ModelError):
    """The device has no room for the cache."""


class Layout(NamedTuple):
    """All that a cache's contents depend on, beside the tokens and the model's weights."""

    model: weakref.ref[torch.nn.Module]
    blocks: int
    key_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device
    longest: int  # the most tokens for which the model rotates in the same way


class Cache:
    """Keeps what a model has read, so that the next prompt need not read its start again.

    Pass one cache to each turn of a conversation. Call `clear` after you change the model's weights
    or its adapters.

    Args:
        int8: hold keys and values in 8 bits, with a scale for each head of each token.
    """

    def __init__(self, int8: bool = False) -> None:
        self._is_int8 = int8
        self.clear()

    def clear(self) -> None:
        """Forget all tokens, and free the memory."""
        self.tokens: list[list[int]] = []  # of each row, from its first place on
        self.memory = torch.empty(0)  # [blocks, keys or values, rows, key heads, places, head size]
        self.scales: Tensor | None = None  # [blocks, rows, key heads, places, key or value]
        self._layout: Layout | None = None

    def _prepare(self, layout: Layout, prompts: Sequence[list[int]], length: int) -> None:
        """Make room for `length` tokens a row, and keep the start that each shares with its prompt.

        A prompt's last token is always read again, for its logits.
        """
        if layout != self._layout or len(prompts) != len(self.tokens):
            self.clear()
        known = self.tokens or [[] for _ in prompts]
        kept = [_shared_start(old, new[:-1]) for old, new in zip(known, prompts, strict=True)]
        if self._layout is None or self.memory.shape[4] < length:
            places = min(round_up(length, _GRAIN), layout.longest)
            memory, scales = _allocated(layout, len(prompts), places, self._is_int8)
            for new, old in ((memory, self.memory), (scales, self.scales)):
                if old is not None and (used := max(map(len, kept))):
                    new[..., :used, :] = old[..., :used, :]
            self.memory, self.scales = memory, scales
        self.tokens, self._layout = kept, layout

    def _of_blocks(self) -> Iterator[tuple[Any, ...]]:
        """Yield each block's keys, values and scales."""
        for block, (keys, values) in enumerate(self.memory):
            yield keys, values, None if self.scales is None else self.scales[block]


def _shared_start(first: list[int], second: list[int]) -> list[int]:
    is_same = map(operator.eq, first, second)
    return first[: sum(itertools.takewhile(bool, is_same))]


def _allocated(layout: Layout, rows: int, places: int, is_int8: bool) -> tuple[Any, Any]:
    import psutil

    shape = layout.blocks, 2, rows, layout.key_heads, places, layout.head_size
    dtype = torch.int8 if is_int8 else layout.dtype
    size = math.prod(shape[:-1]) * (layout.head_size * dtype.itemsize + 4 * is_int8)
    too_large = CacheTooLarge(
        f"a cache for {rows} x {places} tokens takes {format_bytes(size)}, which {layout.device} "
        "does not have free; use fewer prompts, shorter ones, fewer new tokens, or int8"
    )
    # The host grants any request, and ends the process when the memory is used.
    if layout.device.type == "cpu" and size > psutil.virtual_memory().available:
        raise too_large
    try:
        with torch.inference_mode(False):  # the next turn may run outside of it
            memory = torch.empty(shape, dtype=dtype, device=layout.device)
            by_head = shape[0], *shape[2:-1], 2
            return memory, memory.new_empty(by_head, dtype=torch.float32) if is_int8 else None
    except torch.OutOfMemoryError as error:
        raise too_large from error
