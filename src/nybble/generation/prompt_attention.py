"""Attention of a chunk of a prompt to the cache, by PyTorch's kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from nybble.backends.reference.decoder import softmax_beside

# cuDNN's compiles a kernel for each new length.
PRECOMPILED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_to_prompt(
    queries: Tensor,
    stored: Sequence[Any],
    start: int,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Like `ops.attend`, for one row's tokens from the place `start` on."""
    from torch.nn.attention.bias import causal_lower_right  # loads PyTorch's compiler

    tokens, end = queries.shape[1], start + queries.shape[1]
    first = max(start + 1 - window, 0) if window else 0
    keys, values = stored[0][:, :, first:end], stored[1][:, :, first:end]
    if stored[2] is not None:
        scales = stored[2][:, :, first:end]
        keys, values = (keys * scales[..., :1]).to(queries), (values * scales[..., 1:]).to(queries)
    queries = queries.transpose(1, 2)
    holds_scores = softcap or sinks is not None
    needs_mask = holds_scores or 0 < window < end
    if needs_mask or (queries.is_cuda and not _has_flash_attention(queries)):
        # Only flash attention shares keys without holding all the scores.
        group = queries.shape[1] // keys.shape[1]
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    if needs_mask:
        mask = queries.new_ones(tokens, end - first, dtype=torch.bool).tril_(start - first)
        mask = mask.triu_(start - first - window + 1) if window else mask
    else:
        mask = causal_lower_right(tokens, end)
    if holds_scores:
        scores = (queries @ keys.mT).float().mul_(scale / (softcap or 1))
        scores = scores.tanh_().mul_(softcap) if softcap else scores
        sinks = None if sinks is None else sinks[:, None].expand(-1, tokens)
        weights = softmax_beside(scores.masked_fill_(~mask, -torch.inf), sinks)
        return (weights.to(values.dtype) @ values).transpose(1, 2)
    with sdpa_kernel(PRECOMPILED):
        is_grouped = keys.shape[1] != queries.shape[1]
        return scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=is_grouped
        ).transpose(1, 2)


def _has_flash_attention(queries: Tensor) -> bool:
    cuda: Any = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(*[queries] * 3, None, 0.0, False, False))
