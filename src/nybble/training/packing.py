"""Attention in a batch that holds documents end to end, without a mask of all pairs of tokens."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Short documents share a call of attention, under a mask, up to this many tokens. A GPU's host
# takes longer to launch a small call than the GPU does to run it.
SHARED_TOKENS = {"cpu": 128}
_SHARED_ON_GPUS = 1024


class Documents:
    """The documents of a batch, whose rows are counted end to end."""

    def __init__(self, starts: Tensor) -> None:
        self._shape, self._ids = starts.shape, starts.flatten().cumsum(0)
        edges = [*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()]
        most = SHARED_TOKENS.get(starts.device.type, _SHARED_ON_GPUS)
        self._spans: list[list[int]] = []  # the lengths of the documents of each call
        for start, end in itertools.pairwise(edges):
            if not self._spans or sum(self._spans[-1]) + end - start > most:
                self._spans.append([])
            self._spans[-1].append(end - start)
        self._masks: dict[Any, list[Tensor | None]] = {}

    @classmethod
    def of(cls, positions: Tensor, batch: int) -> "Documents | None":
        """A document ends where positions do not go up by one. This waits for the device."""
        positions = positions.expand(batch, -1)
        starts = positions.diff(prepend=positions[:, :1]) != 1
        return cls(starts) if starts.sum() > batch else None

    def whole_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        return _mask(self._ids.view(self._shape), window, dtype)

    def attend(
        self, attend: Callable[..., Tensor], heads: list[Tensor], window: Any, is_causal: bool
    ) -> Tensor:
        """Call `attend(queries, keys, values, mask)` on parts of [batch, tokens, heads, size].

        If `attend` `is_causal` by itself, a lone document needs no mask.
        """
        sizes, key = [*map(sum, self._spans)], (window, is_causal, heads[0].dtype, heads[0].device)
        if key not in self._masks:
            self._masks[key] = [
                None
                if is_causal and len(span) == 1 and (not window or span[0] <= window)
                else _mask(ids[None].to(heads[0].device), window, heads[0].dtype)
                for span, ids in zip(self._spans, self._ids.split(sizes), strict=True)
            ]
        parts = [item.flatten(0, 1)[None].split(sizes, 1) for item in heads]
        return torch.cat([*map(attend, *parts, self._masks[key])], 1)


def _mask(ids: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Return what is added to the scores, [rows, 1, tokens, tokens], for the tokens' documents."""
    sees = (ids[:, None, :, None] == ids[:, None, None, :]).tril_()
    sees = sees.triu_(1 - window) if window else sees
    return torch.full_like(sees, torch.finfo(dtype).min, dtype=dtype).masked_fill_(sees, 0)
