"""Answering a prompt, with the text streamed as it is made."""

import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import BatchEncoding, TextStreamer

from nybble.errors import ModelError
from nybble.generation.static_decoding import (
    WITHOUT_STATIC_CACHE,
    StaticDecoder,
    obstacle_to_static_cache,
)
from nybble.models.annotations import Model, Tokenizer
from nybble.models.calibrate.texts import check_vocabulary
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
) -> Generation:
    """Decode greedily, up to the end of the answer, `max_new_tokens` or the model's context.

    Args:
        static: decode over a static cache, and on CUDA as a graph. It is the default there, and
            with `compile`.
        compile: run the static step's blocks through `torch.compile`, after the first token.
        on_notice: is told why, if the model does not allow one of these.
    """
    # An adapter's layers are in place within its base; a learned prompt needs peft's wrapper.
    if (adapter := getattr(model, "active_peft_config", None)) and not adapter.is_prompt_learning:
        model = model.get_base_model()  # type: ignore[operator]
    if static is None:
        static = compile or model.device.type == "cuda"
    if compile and not static:
        raise ValueError("only the static step can be compiled")
    with explained("encode the prompt"):
        inputs = encode_prompt(tokenizer, prompt.encode().decode())
    length = inputs["input_ids"].shape[1]
    context = getattr(model.config, "max_position_embeddings", None) or length + max_new_tokens
    if length == 0:
        raise ModelError("the prompt gives no tokens; is it empty, or the tokenizer missing?")
    if length >= context:
        raise ModelError(f"the prompt has {length} tokens, but the model's context is {context}")

    check_vocabulary(inputs["input_ids"], model)

    streamer = _TimedStreamer(tokenizer, on_text)
    if static and (obstacle := obstacle_to_static_cache(model)):
        static = False
        on_notice(f"{WITHOUT_STATIC_CACHE}: {obstacle}")
    decoder = StaticDecoder(streamer, compile, on_notice)
    with explained("generate"), torch.inference_mode():
        model.generate(  # type: ignore[operator]
            **inputs.to(model.device),
            max_new_tokens=min(max_new_tokens, context - length),
            do_sample=False,
            num_beams=1,
            streamer=streamer,
            **{"custom_generate": decoder} if static else {},
        )
    start, first, *rest = streamer.times
    rate = len(rest) / (rest[-1] - first - decoder.setup_seconds) if rest else None
    return Generation(1 + len(rest), first - start, rate, decoder.setup_seconds)
