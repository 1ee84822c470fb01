"""A transformer block of one of `models/families.py`, from fused pieces.

A piece that cannot be fused calls its modules instead, so the rest of the block still gains.
"""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nybble.internals.transformers import (
    CACHE_NAMES,
    attention_function,
    attention_of,
    checkpointer_of,
    is_checkpoint_deferred,
)
from nybble.models.families import FAMILIES, Family
from nybble.training import functions, patches, reading
from nybble.training.offload import offloading
from nybble.training.packing import Documents
from nybble.training.patches import Unserved
from nybble.training.products import autocast_dtype

DOCUMENTS = "nybble_documents"  # the keyword that carries `Documents` to the blocks


def family_of_block(block: nn.Module) -> Family | None:
    package, _, name = reading.origin_of(block).partition(":")
    if not package.startswith("transformers.") or not name.endswith("DecoderLayer"):
        return None
    family = FAMILIES.get(name.replace("DecoderLayer", "ForCausalLM"))
    return None if family is None or family.router else family


def check_block(block: Any) -> None:
    attention, origin = block.self_attn, reading.origin_of(block)
    if reading.origin_of(attention) != origin.replace("DecoderLayer", "Attention"):
        raise Unserved(f"its attention has been replaced by {type(attention).__name__}")
    patches.check_unaltered(attention)


def _window(attention: Any, family: Family) -> int | None:
    owner = {"config": attention.config, "layer": attention, None: None}[family.window_in]
    return getattr(owner, "sliding_window", None)


def _read(read: Callable[[Any], Any], module: nn.Module, x: Tensor) -> Any:
    """Return what `read` makes of `module`, or else `module` itself."""
    try:
        if read is not reading.read_linear:
            patches.check_unaltered(module)
        part = read(module)
        reading.check_reachable(x, part)
    except Unserved:
        return module
    return part


def _normalize(norm: Any, x: Tensor) -> Tensor:
    if isinstance(norm, nn.Module):
        return norm(x)
    return x if norm is None else functions.normalize(x, norm, x.dtype)


class _Call:
    """One call of a block. A checkpoint calls it twice, and the modules are read only once."""

    def __init__(
        self, block: Any, x: Tensor, kwargs: dict[str, Any], cache: Any, is_checkpointed: bool
    ) -> None:
        family: Any = family_of_block(block)
        attention = block.self_attn
        self._block, self._attention, self._family = block, attention, family
        self._shape = x.shape[:2]
        self._norms = [
            name and _read(reading.read_norm, getattr(block, name), x) for name in family.norms
        ]
        heads = (attention.q_norm, attention.k_norm) if family.norms_heads else (None, None)
        self._head_norms = [norm and _read(reading.read_norm, norm, x) for norm in heads]
        self._layers = [getattr(attention, name) for name in (*family.attention_inputs, "o_proj")]
        self._linears = [_read(reading.read_linear, layer, x) for layer in self._layers]
        self._mlp = _read(reading.read_mlp, block.mlp, x)

        self._kwargs = {key: value for key, value in kwargs.items() if key not in CACHE_NAMES}
        self._mask = self._kwargs.pop("attention_mask", None)
        self._angles = self._kwargs.pop("position_embeddings")
        self._documents = self._kwargs.pop(DOCUMENTS, None)
        self._window = _window(attention, family)
        if family.window_in:
            self._kwargs["sliding_window"] = self._window
        if family.caps_scores:
            self._kwargs["softcap"] = attention.attn_logit_softcapping
        self._kwargs["dropout"] = attention.attention_dropout if attention.training else 0.0
        self._cache, self._is_checkpointed, self._has_run = cache, is_checkpointed, False

    def __call__(self, x: Tensor) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        is_replay, self._has_run = self._has_run, True
        out = self._attend(self._project(x, before_attention, slice(-1)))
        out = self._project(out.reshape(*x.shape[:2], -1), None, slice(-1, None))
        x = self._add(x, _normalize(after_attention, out), "resid_attn_dropout")

        if isinstance(self._mlp, nn.Module):
            out = self._mlp(_normalize(before_mlp, x))
        else:
            # A replay is only for the gradients, and those need the result only through a norm.
            saving = not self._is_checkpointed, is_replay and after_mlp is None
            rows, norm = self._fusable(x, before_mlp)
            out = functions.feed_forward(rows, norm, self._mlp, *saving).view(x.shape)
        return self._add(x, _normalize(after_mlp, out), "resid_mlp_dropout")

    def _fusable(self, x: Tensor, norm: Any) -> tuple[Tensor, Any]:
        """Return the rows for a fused piece, and the norm that is left for it to do."""
        if isinstance(norm, nn.Module):
            x, norm = norm(x), None
        return x.flatten(0, 1), norm

    def _project(self, x: Tensor, norm: Any, which: slice) -> Tensor:
        if any(isinstance(linear, nn.Module) for linear in self._linears[which]):
            x = _normalize(norm, x)
            return torch.cat([layer(x) for layer in self._layers[which]], -1)
        return functions.project(*self._fusable(x, norm), self._linears[which])

    def _add(self, x: Tensor, change: Tensor, dropout: str) -> Tensor:
        block, change = self._block, change if change.dim() == x.dim() else change.view(x.shape)
        if (module := getattr(block, dropout, None)) is not None:
            change = module(change)
        return x.add(change, alpha=block.residual_multiplier if self._family.has_multipliers else 1)

    def _attend(self, joined: Tensor) -> Tensor:
        attention, key_heads = self._attention, self._attention.config.num_key_value_heads
        heads = joined.view(*self._shape, -1, attention.head_dim)
        if self._family.norms_heads:
            parts = heads.split([heads.shape[2] - 2 * key_heads, key_heads, key_heads], 2)
            heads = torch.cat([*map(_normalize, (*self._head_norms, None), parts)], 2)
        heads = heads.to(autocast_dtype(heads) or joined.dtype)
        queries, keys, values = functions.rotate(heads, key_heads, *self._angles)

        package = sys.modules[reading.origin_of(attention).partition(":")[0]]
        function = attention_function(attention, package.eager_attention_forward)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Any) -> Tensor:
            heads = [item.transpose(1, 2) for item in (queries, keys, values)]
            if self._cache is not None:
                heads[1:] = self._cache.update(*heads[1:], attention.layer_idx)
            return function(attention, *heads, mask, scaling=attention.scaling, **self._kwargs)[0]

        if self._documents is None:
            return attend(queries, keys, values, self._mask)
        is_causal = attention_of(attention) == "sdpa"
        return self._documents.attend(attend, [queries, keys, values], self._window, is_causal)


@dataclasses.dataclass(frozen=True)
class BlockPatch:
    offloads: bool  # a checkpointed block's input goes to host memory

    def __call__(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and "position_embeddings" in kwargs and patches.is_training(block)
        cache = next((kwargs[name] for name in CACHE_NAMES if kwargs.get(name) is not None), None)
        if not is_usual or (cache is not None and type(cache).__name__ != "DynamicCache"):
            return self.plain(block, *args, **kwargs)
        try:
            check_block(block)
            reading.check_reachable(args[0])
            if kwargs.get("output_attentions") or block.self_attn.config.output_attentions:
                raise Unserved("the caller wants the attention's weights")
            if any(item.requires_grad for item in kwargs["position_embeddings"]):
                raise Unserved("its rotations are trained")
        except Unserved as error:
            warnings.warn(f"nybble leaves a block to transformers: {error}", RuntimeWarning, 1)
            return self.plain(block, *args, **kwargs)

        if (checkpoint := checkpointer_of(block)) is None:
            return _Call(block, args[0], kwargs, cache, False)(*args)
        with offloading() if self.offloads else contextlib.nullcontext():
            return checkpoint(_Call(block, args[0], kwargs, None, True), *args)

    @staticmethod
    def plain(block: Any, *args: Any, **kwargs: Any) -> Any:
        documents: Documents | None = kwargs.pop(DOCUMENTS, None)
        if documents is not None:
            family: Any = family_of_block(block)
            dtype = autocast_dtype(args[0]) or args[0].dtype
            kwargs["attention_mask"] = documents.whole_mask(_window(block.self_attn, family), dtype)
        forward = functools.partial(patches.call_original, block, **kwargs)
        checkpoint = is_checkpoint_deferred(block) and checkpointer_of(block)
        return checkpoint(forward, *args) if checkpoint else forward(*args)
