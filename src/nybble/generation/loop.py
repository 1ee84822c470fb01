"""Answering a prompt, with the text streamed as it is made."""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import BatchEncoding, TextStreamer

from nybble.errors import ModelError
from nybble.generation.answers import LEFT_TO_TRANSFORMERS, seeded
from nybble.generation.cache import Cache, CacheTooLarge
from nybble.generation.obstacles import reason_for_no_gain, unwrapped
from nybble.generation.static_decoding import (
    WITHOUT_STATIC_CACHE,
    StaticDecoder,
    obstacle_to_static_cache,
)
from nybble.generation.token_loop import TokenLoop, Unserved
from nybble.models.annotations import Model, Tokenizer
from nybble.models.calibrate.texts import check_vocabulary, context_of
from nybble.models.hub.sources import explained


class Generation(NamedTuple):
    tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token; None if there was only that one
    setup_seconds: float = 0.0  # of compiling and capturing, which the rate leaves out


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Tokenizer, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_text = on_text
        self.times: list[float] = []  # of the prompt, then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> BatchEncoding:
    """Tokenize `prompt` as a user's message, or as plain text if there is no chat template."""
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(  # type: ignore[return-value]
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )


def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str,
    max_new_tokens: int,
    on_text: Callable[[str], None],
    *,
    static: bool | None = None,
    compile: bool = False,
    on_notice: Callable[[str], None] = warnings.warn,
    cache: Cache | None = None,
    seed: int | None = None,
    **sampling: Any,
) -> Generation:
    """Decode up to the end of the answer, `max_new_tokens` or the model's context.

    By default nybble's decoder does that where it is the faster one. Otherwise the static step
    does it on CUDA, and transformers elsewhere.

    Args:
        static: run the model's own layers, either over a static cache or in transformers' loop.
        compile: run the static step's blocks through `torch.compile`, after the first token.
        on_notice: is told why, if the model does not allow one of these.
        cache: for the decoder, which then runs on any device.
        seed, sampling: options of transformers' `generate`. Without any, decoding is greedy.
    """
    model = unwrapped(model)
    if compile and static is False:
        raise ValueError("only the static step can be compiled")
    with explained("encode the prompt"):
        inputs = encode_prompt(tokenizer, prompt.encode().decode())
    length = inputs["input_ids"].shape[1]
    context = context_of(model) or length + max_new_tokens
    if length == 0:
        raise ModelError("the prompt gives no tokens; is it empty, or the tokenizer missing?")
    if length >= context:
        raise ModelError(f"the prompt has {length} tokens, but the model's context is {context}")

    check_vocabulary(inputs["input_ids"], model)

    streamer = _TimedStreamer(tokenizer, on_text)
    options = {**inputs.to(model.device), "do_sample": False, "num_beams": 1, "streamer": streamer}
    options |= sampling | {"max_new_tokens": min(max_new_tokens, context - length)}
    with explained("generate"), torch.inference_mode(), seeded(seed, model.device):
        setup_seconds = _decode(model, options, static, compile, cache, on_notice)
    start, first, *rest = streamer.times
    rate = len(rest) / (rest[-1] - first - setup_seconds) if rest else None
    return Generation(1 + len(rest), first - start, rate, setup_seconds)


def _decode(
    model: Model,
    options: dict[str, Any],
    static: bool | None,
    compile: bool,
    cache: Cache | None,
    on_notice: Callable[[str], None],
) -> float:
    """Return the seconds that it took to prepare the step."""
    run: Any = model.generate
    if static is None and not compile and (cache or not reason_for_no_gain(model)):
        try:
            (loop := TokenLoop(cache, on_notice)).generate(model, run, **options)
            return loop.setup_seconds
        except Unserved as error:
            if isinstance(error.__cause__, CacheTooLarge):
                raise
            on_notice(f"{LEFT_TO_TRANSFORMERS}: {error}")
    if compile or (model.device.type == "cuda" if static is None else static):
        obstacle = "it does not sample" if options["do_sample"] else obstacle_to_static_cache(model)
        if obstacle is None:
            decoder = StaticDecoder(options["streamer"], compile, on_notice)
            run(**options, custom_generate=decoder)
            return decoder.setup_seconds
        on_notice(f"{WITHOUT_STATIC_CACHE}: {obstacle}")
    run(**options)
    return 0.0
