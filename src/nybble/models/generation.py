"""Answering a prompt, with the text streamed as it is made."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import TextStreamer

from nybble.errors import ModelError
from nybble.models.texts import check_vocabulary


class Generation(NamedTuple):
    tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token; None if there was only that one


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_text = on_text
        self.times: list[float] = []  # of the prompt, then of each token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)


def encode_prompt(tokenizer: Any, prompt: str) -> Any:
    """Tokenize `prompt` as a user's message, or as plain text if there is no chat template."""
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )


def generate(
    model: Any, tokenizer: Any, prompt: str, max_new_tokens: int, on_text: Callable[[str], None]
) -> Generation:
    """Decode greedily, up to the end of the answer, `max_new_tokens` or the model's context."""
    try:
        inputs = encode_prompt(tokenizer, prompt.encode().decode())
    except Exception as error:  # a chat template is a program, and may raise anything
        raise ModelError(f"cannot encode the prompt: {error}") from error
    length = inputs["input_ids"].shape[1]
    context = getattr(model.config, "max_position_embeddings", None) or length + max_new_tokens
    if length == 0:
        raise ModelError("the prompt gives no tokens; is it empty, or the tokenizer missing?")
    if length >= context:
        raise ModelError(f"the prompt has {length} tokens, but the model's context is {context}")

    check_vocabulary(inputs["input_ids"], model)

    streamer = _TimedStreamer(tokenizer, on_text)
    with torch.inference_mode():
        model.generate(
            **inputs.to(model.device),
            max_new_tokens=min(max_new_tokens, context - length),
            do_sample=False,
            num_beams=1,
            streamer=streamer,
        )
    start, first, *rest = streamer.times
    return Generation(
        1 + len(rest), first - start, len(rest) / (rest[-1] - first) if rest else None
    )
