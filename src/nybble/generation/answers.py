"""Answering prompts: text in, text out."""

import collections
import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from nybble.errors import ModelError
from nybble.generation.cache import Cache, CacheTooLarge
from nybble.generation.obstacles import unwrapped
from nybble.generation.pieces import Answer, Piece, Reader
from nybble.models.annotations import Model, Tokenizer
from nybble.models.calibrate.texts import check_vocabulary, context_of
from nybble.models.hub.sources import explained

Prompt = str | Sequence[Mapping[str, Any]]  # a user's message, or a whole conversation
LEFT_TO_TRANSFORMERS = "generating with transformers' own layers"
# A stream that its caller has left may still be writing to its cache.
_turns: weakref.WeakKeyDictionary[Cache, threading.Lock] = weakref.WeakKeyDictionary()


class PromptTooLong(ModelError):
    """The model's context leaves no room for an answer."""


def generate(
    model: Model, tokenizer: Tokenizer, prompts: Prompt | Sequence[Prompt], **options: Any
) -> str | list[str]:
    """Return a causal language model's answer to a prompt, or a list of answers to several.

    A prompt is a text or a list of messages, and goes into the chat template if there is one. The
    options are those of `stream`.
    """
    answers = [""] * (1 if _is_one(prompts) else len(prompts))
    for row, text in stream(model, tokenizer, prompts, **options):
        answers[row] += text
    return answers[0] if _is_one(prompts) else answers


def stream(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Prompt | Sequence[Prompt],
    *,
    max_new_tokens: int = 128,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    cache: Cache | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> Generator[Piece, None, None]:
    """Yield the answers to `prompts` as they are made. Closing the iterator ends the work.

    An option that is None comes from the model's generation config.

    Args:
        max_new_tokens: an answer also ends at the model's context.
        temperature: 0 always picks the likeliest token. Any other turns sampling on, and so do
            `top_k`, `top_p` and `min_p`, which mean what they do in transformers.
        seed: makes sampling repeat, and leaves PyTorch's random state as it was.
        stop: texts that end an answer, and are left out of it.
        cache: keeps what the model has read for the next call.
        on_notice: is told why, if the work takes a slower way. By default that is a warning.
    """
    model = unwrapped(model)
    if not isinstance(cache, Cache | None):
        raise TypeError(f"cache must be a nybble.Cache, got {type(cache).__name__}")
    options = sampling_options(temperature, top_k, top_p, min_p, repetition_penalty)
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be a positive integer, got {max_new_tokens!r}")
    stop = model.generation_config.stop_strings if stop is None else stop
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(stops):
        raise ValueError("a text in stop is empty")
    batch: Any = [prompts] if _is_one(prompts) else prompts
    rows = [_encoded(tokenizer, prompt) for prompt in batch]
    if not rows:
        raise ValueError("there is no prompt")
    batches = _batches(model, rows, max_new_tokens)
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    reader = Reader([Answer(tokenizer, ends, stops) for _ in rows])
    draws = None if seed is None else torch.Generator(model.device).manual_seed(seed)

    def work() -> None:
        with _turns.setdefault(cache, threading.Lock()) if cache else contextlib.nullcontext():
            for numbers, inputs in batches:
                if not reader.is_closed:
                    reader.begin(numbers)
                    _run(model, reader, options | inputs, draws, cache, on_notice or warnings.warn)

    return reader.pieces(work)


def sampling_options(
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
    repetition_penalty: float | None = None,
) -> dict[str, Any]:
    """Return these as options of transformers' `generate`."""
    if temperature is not None and not temperature >= 0:
        raise ValueError(f"temperature must be 0 or more, got {temperature}")
    for name, share in (("top_p", top_p), ("min_p", min_p)):
        if share is not None and not 0 <= share <= 1:
            raise ValueError(f"{name} must be from 0 to 1, got {share}")
    if top_k is not None and (not isinstance(top_k, int) or top_k < 0):
        raise ValueError(f"top_k must be a whole number, or 0 for all tokens, got {top_k}")
    if repetition_penalty is not None and not repetition_penalty > 0:
        raise ValueError(f"repetition_penalty must be above 0, got {repetition_penalty}")
    shaping = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    options: dict[str, Any] = {key: float(x) for key, x in shaping.items() if x is not None}
    options |= {} if top_k is None else {"top_k": top_k}
    if options:
        options = {"do_sample": False} if temperature == 0 else options | {"do_sample": True}
    if repetition_penalty is not None:
        options["repetition_penalty"] = float(repetition_penalty)
    return options


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, enabled=seed is not None, device_type=device.type):
        if seed is not None:
            state = torch.Generator(device).manual_seed(seed).get_state()
            owner = torch.get_device_module(device) if devices else torch
            owner.set_rng_state(state, *devices)
        yield


def own_generate(model: Model) -> Callable[..., Any]:
    """Return the `generate` of the model's class, whatever `accelerate` has put in its place."""
    kind: Any = type(model)
    return functools.partial(kind.generate, model)


def _is_one(prompts: Any) -> bool:
    if isinstance(prompts, Mapping):
        raise TypeError("a prompt must be a text or a list of messages, but is a single message")
    return isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Mapping))


def _encoded(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    with explained("encode the prompt"):
        if isinstance(prompt, str) and tokenizer.chat_template is None:
            return tokenizer(prompt)["input_ids"]
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        encoded: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return encoded["input_ids"]


def _batches(
    model: Model, rows: list[list[int]], new_tokens: int
) -> list[tuple[list[int], dict[str, Any]]]:
    """Return the numbers and the inputs of each batch. Its answers all end with the context."""
    longest, by_room = max(map(len, rows)), collections.defaultdict(list)
    context = context_of(model) or longest + new_tokens
    if not all(rows):
        raise ModelError("a prompt gives no tokens; is it empty, or the tokenizer missing?")
    if longest >= context:
        raise PromptTooLong(
            f"the prompt has {longest} tokens, but the model's context is {context}"
        )
    for number, row in enumerate(rows):
        by_room[min(new_tokens, context - len(row))].append(number)
    return [
        (numbers, _padded(model, [rows[x] for x in numbers]) | {"max_new_tokens": room})
        for room, numbers in by_room.items()
    ]


def _padded(model: Model, rows: list[list[int]]) -> dict[str, Any]:
    length = max(map(len, rows))
    # A repetition penalty also counts the padding, so that is a token which the row has anyway.
    ids = torch.tensor([row[:1] * (length - len(row)) + row for row in rows])
    mask = torch.arange(length) >= length - torch.tensor([*map(len, rows)])[:, None]
    check_vocabulary(ids, model)
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def _run(
    model: Model,
    reader: Reader,
    options: dict[str, Any],
    draws: torch.Generator | None,
    cache: Cache | None,
    on_notice: Callable[[str], None],
) -> None:
    from transformers import StoppingCriteriaList

    from nybble.generation.token_loop import TokenLoop, Unserved

    options |= {"streamer": reader, "stopping_criteria": StoppingCriteriaList([reader.is_done])}
    options |= {"stop_strings": None, "num_beams": 1, "num_return_sequences": 1}
    generate = own_generate(model)
    try:
        TokenLoop(cache, on_notice, draws).generate(model, generate, **options)
    except Unserved as error:
        if isinstance(error.__cause__, CacheTooLarge):
            raise error.__cause__ from None
        on_notice(f"{LEFT_TO_TRANSFORMERS}: {error}")
        with seeded(None if draws is None else draws.initial_seed(), model.device):
            generate(**options)
