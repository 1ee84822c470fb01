"""Greedy decoding over a static cache, with the one-token step replayed as a CUDA graph.

This runs a model's own layers, so it serves architectures that the decoder does not know.
"""

import collections
import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    DynamicLayer,
    GenerationConfig,
    GenerationMixin,
    StaticLayer,
)

from nybble.errors import is_our_mistake
from nybble.formats.layouts import round_up
from nybble.generation import lean_steps
from nybble.generation.graphs import replayable
from nybble.internals import transformers as internals
from nybble.models.annotations import Model
from nybble.models.hub.sources import first_line

WITHOUT_STATIC_CACHE = "decoding without a static cache or a CUDA graph"
# Each step attends to the whole cache, so that starts with room for about this many new tokens,
# and doubles when it is full.
_FIRST_ROOM = 256
_ALIGNMENT = 64

# From tokens, their positions and a cache to logits.
_Forward = Callable[[Tensor, Tensor, Cache], Tensor]


def obstacle_to_static_cache(model: Model) -> str | None:
    """Say why `model` must be left to transformers' own loop, if it must."""
    if not internals.knows_static_steps():
        return "nybble does not know this version of transformers"
    kind = type(model)
    if (
        not issubclass(kind, GenerationMixin)
        or kind.prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation
        or not (internals.has_static_shapes(model) and kind.is_backend_compatible())
        or "position_ids" not in inspect.signature(model.forward).parameters
    ):
        return f"{kind.__name__} does not take transformers' standard step"
    # Others, such as FlashAttention, take no mask that could hide the cache's empty places.
    if (attention := internals.attention_of(model)) not in ("sdpa", "eager"):
        return f"the model attends by {attention}"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "the model is spread over several devices"
    layers = DynamicCache(config=model.config).layers
    if not set(map(type, layers)) <= {DynamicLayer, internals.sliding_cache_layer()}:
        return f"{kind.__name__} caches more than keys and values"
    return None


class _Layer(StaticLayer):
    """Writes at a position that all layers share. A sliding window is left to the mask."""

    def __init__(self, prompt: Any, position: Tensor) -> None:
        super().__init__(prompt.keys.shape[2])
        self.keys: Tensor = prompt.keys
        self.values: Tensor = prompt.values
        self.position, self.cumulative_length, self.is_initialized = position, position[0], True

    def grow(self, length: int) -> None:
        padding = 0, 0, 0, length - self.max_cache_len
        self.keys = torch.nn.functional.pad(self.keys, padding).contiguous()
        self.values = torch.nn.functional.pad(self.values, padding).contiguous()
        self.max_cache_len = length

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.position, key_states)
        self.values.index_copy_(2, self.position, value_states)
        return self.keys, self.values


class _Step:
    """The model's step from one token to the next one's logits, at fixed addresses."""

    def __init__(self, forward: _Forward, prompt: Any, on_notice: Callable[[str], None]) -> None:
        keys = prompt.layers[0].keys
        self.token = keys.new_zeros((1, 1), dtype=torch.int64)
        self._position = self.token.new_full((1,), keys.shape[2])
        self.cache: Any = Cache(layers=[_Layer(layer, self._position) for layer in prompt.layers])
        # It writes to one place of the cache and changes nothing else, so it may be repeated.
        self.rehearse = functools.partial(forward, self.token, self._position, self.cache)
        self._on_notice, self._captures = on_notice, keys.is_cuda
        self._replay: Callable[[], Tensor] | None = None

    def capture(self) -> None:
        self._replay = None
        if self._captures:
            self._replay = replayable(self.rehearse, self.token.device, self._on_notice)
            self._captures = self._replay is not None

    def take(self) -> Tensor:
        logits = (self._replay or self.rehearse)()
        self._position += 1
        return logits


class StaticDecoder:
    """A loop for transformers' `generate`, which supplies the logits processors and stop rules.

    The prompt runs as usual, and its token is streamed before anything is compiled or captured.
    """

    def __init__(self, streamer: Any, compiles: bool, on_notice: Callable[[str], None]) -> None:
        self._streamer, self._compiles, self._on_notice = streamer, compiles, on_notice
        self.setup_seconds = 0.0  # of compiling and capturing

    def __call__(
        self,
        model: Model,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor:
        start, end = input_ids.shape[1], generation_config.max_length
        ids = torch.nn.functional.pad(input_ids, (0, end - start))
        on_host = ids.cpu().pin_memory() if ids.is_cuda else ids.cpu()
        waiting: collections.deque[tuple[int, Any]] = collections.deque()
        with contextlib.closing(self._logits(model, ids, start)) as steps:
            for at, logits in enumerate(steps, start):
                ids[:, at] = logits_processor(ids[:, :at], logits[:, -1].float()).argmax(dim=-1)
                on_host[:, at].copy_(ids[:, at], non_blocking=ids.is_cuda)
                event = (
                    torch.cuda.current_stream(ids.device).record_event() if ids.is_cuda else None
                )
                waiting.append((at, event))
                # The host reads a token while the GPU works on the next, except at the two ends.
                lookahead = 1 if start < at < end - 1 else 0
                while len(waiting) > lookahead:
                    place, event = waiting.popleft()
                    if event is not None:
                        event.synchronize()
                    self._streamer.put(on_host[:, place])
                    if stopping_criteria(on_host[:, : place + 1], None).all():
                        self._streamer.end()
                        return on_host[:, : place + 1]
        return on_host

    def _logits(self, model: Model, ids: Tensor, start: int) -> Generator[Tensor, None, None]:
        """Yield the logits for each place of `ids` from `start` on, which the caller then fills."""
        forward, prompt = _forward_of(model), DynamicCache(config=model.config)
        prompt.layers = [DynamicLayer() for _ in prompt.layers]
        with contextlib.ExitStack() as changes:
            changes.enter_context(lean_steps.precompiled_attention())
            yield forward(ids[:, :start], torch.arange(start, device=ids.device), prompt)

            if not all(_holds(start, layer) for layer in prompt.layers):
                self._on_notice(f"{WITHOUT_STATIC_CACHE}: the model has a cache of its own kind")
                for at in range(start, ids.shape[1] - 1):
                    yield forward(ids[:, at : at + 1], ids.new_full((1,), at), prompt)
                return

            began, step = time.perf_counter(), _Step(forward, prompt, self._on_notice)
            del prompt
            for at in range(start, ids.shape[1] - 1):
                step.token.copy_(ids[:, at : at + 1])
                if at == step.cache.layers[0].max_cache_len:
                    length = min(at + max(_FIRST_ROOM, at - start), ids.shape[1])
                    for layer in step.cache.layers:
                        layer.grow(round_up(length, _ALIGNMENT))
                    if at == start:
                        self._make_lean(model, step, changes)
                    step.capture()
                    self.setup_seconds += time.perf_counter() - began
                yield step.take()
                began = time.perf_counter()

    def _make_lean(self, model: Model, step: _Step, changes: contextlib.ExitStack) -> None:
        changes.enter_context(lean_steps.grouped_attention(model))
        if self._compiles:
            try:
                with contextlib.ExitStack() as attempt:
                    attempt.enter_context(lean_steps.compiled_blocks(model, step.cache))
                    step.rehearse()
                    changes.enter_context(attempt.pop_all())
                return
            except (RuntimeError, AttributeError, ValueError) as error:
                if is_our_mistake(error):
                    raise
                self._on_notice(f"decoding without torch.compile: {first_line(error)}")
        changes.enter_context(lean_steps.fused_norms(model))


def _holds(tokens: int, layer: Any) -> bool:
    return type(layer) is DynamicLayer and layer.get_seq_length() == tokens


def _forward_of(model: Model) -> _Forward:
    names = inspect.signature(model.forward).parameters
    cache_name = "cache" if "cache" in names else "past_key_values"  # in older transformers
    options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in names else {})
    return lambda tokens, positions, cache: (
        model(tokens, position_ids=positions[None], **{cache_name: cache}, **options).logits
    )
