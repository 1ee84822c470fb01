"""The decoder behind transformers' `generate`.

transformers reads the options, and supplies the logits processors and the stop rules. So every
option means what it means there. They run on the device, between the decoder's steps.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList, StopStringCriteria

from nybble.errors import ModelError
from nybble.generation.cache import Cache
from nybble.generation.decoder import Decoder
from nybble.generation.graphs import replayable
from nybble.generation.native_decoder import decoder_for
from nybble.generation.obstacles import obstacle_to_decoder
from nybble.models.annotations import Model
from nybble.models.families import family_of

_ARGUMENTS = {
    *("inputs", "input_ids", "attention_mask", "generation_config", "logits_processor"),
    *("stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer"),
}
_SAME_RESULTS = (None, "dynamic", "static", "hybrid")  # of `cache_implementation`


class Unserved(ModelError):
    """The decoder cannot do this call. Nothing has been read or streamed yet."""


class TokenLoop:
    """One call of `generate`."""

    def __init__(
        self,
        cache: Cache | None,
        on_notice: Callable[[str], None],
        draws: torch.Generator | None = None,
    ) -> None:
        self._cache, self._on_notice, self._draws = cache or Cache(), on_notice, draws
        self.setup_seconds = 0.0  # of compiling the step and capturing it

    def generate(self, model: Model, generate: Callable[..., Any], **arguments: Any) -> Tensor:
        """Run transformers' `generate` of `model` with this loop, or raise `Unserved`."""
        if obstacle := obstacle_to_decoder(model):
            raise Unserved(obstacle)
        known = _ARGUMENTS | vars(GenerationConfig()).keys()
        kinds, family = arguments.get("token_type_ids"), family_of(model)
        if kinds is not None and family and family.sees_images and not kinds.any():
            known.add("token_type_ids")  # a processor gives these for plain text too
        for name in (name for name in arguments.keys() - known if arguments[name] is not None):
            raise Unserved(f"the decoder does not take {name}")
        # transformers hands a loop of ours neither the streamer nor the tokenizer.
        self._streamer, tokenizer = arguments.pop("streamer", None), arguments.get("tokenizer")
        configs = arguments.get("generation_config"), model.generation_config
        if arguments.get("token_healing", any(x and x.token_healing for x in configs)):
            raise Unserved("the decoder does not do token healing")
        strings = [config.stop_strings for config in configs if config and config.stop_strings]
        if tokenizer and (stops := arguments.get("stop_strings", next(iter(strings), None))):
            given = arguments.get("stopping_criteria") or ()
            criteria = StoppingCriteriaList([*given, StopStringCriteria(tokenizer, stops)])
            arguments |= {"stop_strings": None, "stopping_criteria": criteria}
        return generate(**arguments | {"custom_generate": self})

    def __call__(
        self,
        model: Model,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor:
        _check_options(generation_config)
        prompts = _unpadded(input_ids, model_kwargs.get("attention_mask"))
        decoder, rules = decoder_for(model, self._cache), (logits_processor, stopping_criteria)
        with decoder.threads():
            return self._run(decoder, prompts, input_ids, generation_config, *rules)

    def _run(
        self,
        decoder: Decoder,
        prompts: list[list[int]],
        input_ids: Tensor,
        config: GenerationConfig,
        logits_processor: Any,
        stopping_criteria: Any,
    ) -> Tensor:
        (rows, start), end = input_ids.shape, config.max_length
        try:
            decoder.start(prompts, end - start)
        except ModelError as error:
            raise Unserved(str(error)) from error
        if self._streamer is not None:
            self._streamer.put(input_ids.cpu())

        ids = torch.nn.functional.pad(input_ids.to(decoder.tokens), (0, end - start))
        is_done, padding = (
            ids.new_zeros(rows, dtype=torch.bool),
            _padding(config, stopping_criteria),
        )
        news = torch.empty(2, rows, dtype=torch.int64, device="cpu", pin_memory=ids.is_cuda)
        logits, step, beside = (
            decoder.read_prompts(),
            None,
            torch.Stream(ids.device) if ids.is_cuda else None,
        )
        for at in range(start, end):
            scores = logits_processor(ids[:, :at], logits.clone()) if logits_processor else logits
            tokens = _drawn(scores, self._draws) if config.do_sample else scores.argmax(dim=-1)
            tokens = (
                tokens if padding is None or rows == 1 else tokens.masked_fill(is_done, padding)
            )
            decoder.tokens.copy_(tokens[:, None])
            # The GPU takes the next step while the host and a second stream deal with this token.
            is_ahead = step is not None and ids.is_cuda and at + 1 < end
            if beside:
                beside.wait_stream(torch.accelerator.current_stream(ids.device))
                logits = step() if step and is_ahead else logits
            with beside or contextlib.nullcontext():
                ids[:, at] = tokens
                is_done |= stopping_criteria(ids[:, : at + 1], None)
                news.copy_(torch.stack([tokens, is_done]))
            if self._streamer is not None:
                self._streamer.put(news[0].clone())
            if news[1].all() or at + 1 == end:
                break
            step = step or self._step_of(decoder)
            logits = logits if is_ahead else step()
            decoder.lengths += 1
            for known, token in zip(self._cache.tokens, news[0].tolist(), strict=True):
                known.append(token)
        if self._streamer is not None:
            self._streamer.end()
        return ids[:, : at + 1].to(input_ids.device).contiguous()

    def _step_of(self, decoder: Decoder) -> Callable[[], Tensor]:
        if not decoder.tokens.is_cuda:
            return decoder.step
        began = time.perf_counter()
        replay = replayable(decoder.step, decoder.tokens.device, self._on_notice)
        self.setup_seconds = time.perf_counter() - began
        return replay or decoder.step


def _check_options(config: GenerationConfig) -> None:
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise Unserved(f"the decoder does not do {mode.replace('_', ' ')}")
    if config.return_dict_in_generate:
        raise Unserved("the decoder returns only tokens, but return_dict_in_generate is set")
    if config.cache_implementation not in _SAME_RESULTS:
        raise Unserved(f"the decoder has no {config.cache_implementation} cache")


def _unpadded(input_ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    if mask is None:
        return input_ids.tolist()
    mask = mask.bool().cpu()
    if not mask[:, -1].all() or (mask[:, :-1] > mask[:, 1:]).any():
        raise Unserved("the decoder takes prompts that are padded only on the left")
    return [row[kept].tolist() for row, kept in zip(input_ids.cpu(), mask, strict=True)]


def _padding(config: GenerationConfig, stopping_criteria: Any) -> int | None:
    """Return what follows a row's end. As in transformers, without an end token a row runs on."""
    ends = [rule.eos_token_id for rule in stopping_criteria if hasattr(rule, "eos_token_id")]
    if not ends:
        return None
    return int(ends[0].flatten()[0]) if config.pad_token_id is None else config.pad_token_id


def _drawn(scores: Tensor, draws: torch.Generator | None) -> Tensor:
    return torch.multinomial(scores.softmax(dim=-1), num_samples=1, generator=draws).squeeze(1)
