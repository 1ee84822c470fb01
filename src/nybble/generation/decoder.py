"""A transformer's forward pass for generating, over the tensors of a transformers model.

Each row of a batch has its own length in the cache, so there is no padding and no mask. The prompts
are read end to end, a chunk at a time, and then all rows take their steps together.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble import ops
from nybble.errors import ModelError
from nybble.generation.cache import Cache, Layout
from nybble.generation.layers import Layers, Stream, mixed
from nybble.generation.prompt_attention import attend_to_prompt
from nybble.models.annotations import Model
from nybble.models.families import Family, family_of

# Tokens of prompts that are read at a time. Each chunk on a GPU dequantizes all weights once.
GPU_CHUNK, SMALL_CHUNK = 4096, 512


class Span(NamedTuple):
    """Places of one prompt that are read together."""

    row: int
    start: int
    end: int


class _Block:
    def __init__(self, block: Any, family: Family, config: Any, layer_type: str | None) -> None:
        attention, self.layer_type = block.self_attn, layer_type
        self.head_counts = config.num_attention_heads, *[config.num_key_value_heads] * 2
        self.attention_inputs = Layers(attention, family.attention_inputs)
        self.attention_output = Layers(attention, ["o_proj"])
        mlp, activation = getattr(block, family.mlp), getattr(config, family.activation_key)
        router = family.router_of(block)
        self.mixture = None if router is None else functools.partial(mixed, mlp, router)
        if router is None:
            self.mlp = Layers(mlp, family.mlp_inputs, activation), Layers(mlp, ["down_proj"])
        self.norms: list[Any] = [name and getattr(block, name).weight for name in family.norms]
        self.head_norms = [None, None]
        if family.norms_heads:
            self.head_norms = [attention.q_norm.weight, attention.k_norm.weight]
        owner = {"config": config, "layer": attention, None: None}[family.window_in]
        window = getattr(owner, "sliding_window", None) or 0
        softcap = (config.attn_logit_softcapping or 0.0) if family.caps_scores else 0.0
        sinks = attention.sinks.detach().float() if family.has_sinks else None
        self.attending = attention.scaling, window, softcap, sinks


class Decoder:
    """For a model that has no `obstacle_to_decoder`. It copies no weight."""

    def __init__(self, model: Model, cache: Cache) -> None:
        family: Any = family_of(model)
        self._model, self._family, self._cache = model, family, cache
        self._body: Any = family.body_of(model)
        self._head: Any = model.lm_head
        self._config = config = self._body.config
        layers = self._body.layers[: config.num_hidden_layers]
        kinds = config.layer_types if family.rotates_by_layer_type else [None] * len(layers)
        self._blocks = [
            _Block(layer, family, config, kind) for layer, kind in zip(layers, kinds, strict=True)
        ]
        self._head_size = layers[0].self_attn.head_dim
        self._norming = config.rms_norm_eps, family.norm_offset

    def threads(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which to use the decoder, and to work between its steps."""
        return contextlib.nullcontext()

    def start(self, prompts: Sequence[list[int]], new_tokens: int) -> None:
        """Allocate all that the prompts and their answers need, or raise `ModelError`."""
        model, config, longest = self._model, self._config, max(map(len, prompts))
        limit, length = config.max_position_embeddings, longest + new_tokens
        if length > limit:
            raise ModelError(f"{length} tokens do not fit the model's context of {limit}")
        if config.rope_parameters.get("rope_type") == "longrope":
            switch = config.rope_parameters["original_max_position_embeddings"]
            if longest <= switch < length - 1:
                raise ModelError(f"the model changes its rotations after {switch} tokens")
            limit = switch if longest <= switch else limit
        sizes = len(self._blocks), config.num_key_value_heads, self._head_size
        layout = Layout(weakref.ref(model), *sizes, model.dtype, model.device, limit)
        self._cache._prepare(layout, prompts, length - 1)  # the last token is never read

        self._prompts, kinds = prompts, {block.layer_type for block in self._blocks}
        self._rotations = {kind: self._rotations_of(kind) for kind in kinds}
        self.tokens = torch.zeros(len(prompts), 1, dtype=torch.int64, device=model.device)
        self.lengths = self.tokens.new_tensor([*map(len, prompts)], dtype=torch.int32)

    def _rotations_of(self, layer_type: str | None) -> Tensor:
        """The model's own module knows each kind of rope scaling."""
        places = torch.arange(self._cache.memory.shape[4], device=self._model.device)
        like, kind = places.new_empty(0, dtype=torch.float32), [layer_type] if layer_type else []
        # A short call first, which undoes what an earlier long one has done to dynamic rope.
        self._body.rotary_emb(like, places[None, :1], *kind)
        cosines, sines = self._body.rotary_emb(like, places[None], *kind)
        pairs = cosines.shape[-1] // (2 if self._family.repeats_angles else 1)
        return torch.stack([cosines[0], sines[0]], dim=1)[..., :pairs].contiguous()

    def read_prompts(self) -> Tensor:
        """Read what the cache lacks of each prompt, and return the logits [rows, vocabulary]."""
        family, last = self._family, []
        holds_scores = family.caps_scores or family.has_sinks or self._model.device.type == "cpu"
        for spans in self._chunks(SMALL_CHUNK if holds_scores else GPU_CHUNK):
            parts = [self._prompts[span.row][span.start : span.end] for span in spans]
            tokens = self.tokens.new_tensor([[*itertools.chain(*parts)]])
            for span, part, hidden in zip(spans, parts, self._read(spans, tokens), strict=True):
                self._cache.tokens[span.row] += part
                last += [hidden] if span.end == len(self._prompts[span.row]) else []
        return self._logits(torch.stack(last))

    def _read(self, spans: list[Span], tokens: Tensor) -> Sequence[Tensor]:
        """Return the last hidden state of each span."""
        starts = self.lengths.new_tensor([span.start for span in spans]).split(1)
        hidden = self._hidden(tokens, functools.partial(self._attend_in, spans, starts))
        return [own[-1].clone() for own in hidden[0].split([x.end - x.start for x in spans])]

    def _chunks(self, size: int) -> list[list[Span]]:
        chunks: list[list[Span]] = []
        room = 0
        for row, (prompt, known) in enumerate(zip(self._prompts, self._cache.tokens, strict=True)):
            start = len(known)
            while start < len(prompt):
                if not room:
                    chunks, room = [*chunks, []], size
                end = min(start + room, len(prompt))
                chunks[-1].append(Span(row, start, end))
                start, room = end, room - (end - start)
        return chunks

    def step(self) -> Tensor:
        """Return the logits after `tokens`, which go to the places `lengths`. It can repeat."""
        return self._logits(self._hidden(self.tokens, self._attend_once)[:, 0])

    def _turning(self, block: _Block) -> tuple[Any, ...]:
        return self._rotations[block.layer_type], *block.head_norms, *self._norming

    def _attend_once(self, block: _Block, stored: Sequence[Any], stream: Stream) -> Tensor:
        new = stream.read(block.norms[0], block.attention_inputs)
        heads, cache = new.unflatten(-1, (-1, self._head_size)), (*stored, self.lengths)
        return ops.store_and_attend(heads, *cache, *self._turning(block), *block.attending)

    def _attend_in(
        self, spans: list[Span], starts: Any, block: _Block, stored: Any, stream: Stream
    ) -> Tensor:
        parts = block.attention_inputs.apart(stream.normed(block.norms[0]))
        new: Sequence[Tensor] = [part.unflatten(-1, (-1, self._head_size)) for part in parts]
        new = new if new[1:] else new[0].split(block.head_counts, 2)
        sizes, results = [span.end - span.start for span in spans], []
        for span, start, *own in zip(spans, starts, *(x.split(sizes, 1) for x in new), strict=True):
            row = [x if x is None else x[span.row, None] for x in stored]
            queries = ops.rotate_and_store(*own, *row, start, *self._turning(block))
            results.append(attend_to_prompt(queries, row, span.start, *block.attending))
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def _hidden(self, tokens: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        factor, share = 1.0, 1.0
        if self._family.has_multipliers:
            factor, share = self._config.embedding_multiplier, self._config.residual_multiplier

        stream = Stream(self._body.embed_tokens(tokens), factor, self._norming)
        for block, stored in zip(self._blocks, self._cache._of_blocks(), strict=True):
            _, after_attention, before_mlp, after_mlp = block.norms
            attended = attend(block, stored, stream).flatten(2)
            stream.add(attended, block.attention_output, after_attention, share)
            if block.mixture is None:
                stream.add(stream.read(before_mlp, block.mlp[0]), block.mlp[1], after_mlp, share)
            else:
                stream.add(block.mixture(stream.normed(before_mlp)), None, after_mlp, share)
        return stream.normed(self._body.norm.weight)

    def _apply_head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits, config = self._apply_head(hidden).float(), self._config
        if self._family.has_multipliers:
            logits = logits / config.logits_scaling
        if self._family.caps_logits and (cap := config.final_logit_softcapping):
            logits = (logits / cap).tanh() * cap
        return logits
