"""nybble's decoder: tokens a second, beside the most that the memory's bandwidth allows."""

import argparse
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import tokenizers
import torch
import transformers

import nybble
from nybble.models.quantize.report import model_bytes

import harness
import llama
from generate import refuse
from report import Row

NEW_TOKENS = 256
CASES = [(1, 16), (1, 8192), (1, 32768), (16, 16)]  # prompts, and their length


def tokenizer_for(model: Any) -> Any:
    words = {f"w{index}": index for index in range(model.config.vocab_size)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def copy_bandwidth(device: str) -> float:
    """Return the bytes read and written in a second."""
    source = torch.zeros(1 << (28 if device == "cpu" else 30), dtype=torch.uint8, device=device)
    target, wait = torch.empty_like(source), torch.get_device_module(device).synchronize

    def once() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        wait()
        return 40 * source.nbytes / (time.perf_counter() - start)

    return max(once() for _ in range(3))


def step_bytes(model: Any, batch: int, length: int) -> int:
    """The weights but for the embeddings, and the cache halfway through the answer."""
    config = model.config
    place = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache = batch * (length + NEW_TOKENS // 2) * place * model.dtype.itemsize
    return model_bytes(model) - model.get_input_embeddings().weight.nbytes + cache


def timed(model: Any, tokenizer: Any, prompts: list[str], **options: Any) -> tuple[float, ...]:
    """Return the seconds to the first token, for each later one, and in all."""
    start = time.perf_counter()
    pieces = nybble.stream(
        model, tokenizer, prompts, max_new_tokens=NEW_TOKENS, on_notice=refuse, **options
    )
    times = [time.perf_counter() - start for piece in pieces if piece.row == 0]
    return times[0], (times[-1] - times[2]) / (len(times) - 3), times[-1]


def by_generate(model: Any, length: int, new_tokens: int) -> float:
    ids, start = torch.ones(1, length, dtype=torch.int64, device=model.device), time.perf_counter()
    model.generate(ids, attention_mask=ids, max_new_tokens=new_tokens).tolist()
    return time.perf_counter() - start


def step_rows(options: argparse.Namespace) -> Iterator[Row]:
    """The first of `rows` alone, for comparing architectures."""
    model = llama.quantized(llama.dense(options.device), nybble)
    work = model, tokenizer_for(model), ["w1 " * 16]
    later = statistics.median(timed(*work)[1] for _ in range(3))
    yield Row({"work": "1 x 16 tokens"}, {"nybble": 1 / later}, {})


def rows(options: argparse.Namespace) -> Iterator[Row]:
    dense = llama.dense(options.device)
    dense.config.max_position_embeddings = 1 << 16
    model, tokenizer = llama.quantized(dense, nybble), tokenizer_for(dense)
    bandwidth, rounds = copy_bandwidth(options.device), 1 if harness.is_rehearsal else 3
    cases = [(*case, {}) for case in CASES] + [(1, 16, {"temperature": 0.7, "top_p": 0.9})]
    for batch, length, sampling in cases:
        length //= 16 if options.device == "cpu" else 1
        work, figures = (tokenizer, ["w1 " * length] * batch), {}
        for name, contender in (("bf16", dense), ("nybble", model)):
            samples = [timed(contender, *work, **sampling) for _ in range(rounds)]
            first, later, whole = map(statistics.median, zip(*samples, strict=True))
            figures[name] = batch / later
        figures["floor"] = batch * bandwidth / step_bytes(model, batch, length)
        labels = {"work": f"{batch} x {length} tokens" + (", sampled" if sampling else "")}
        ratios = {f"x {name}": figures["nybble"] / figures[name] for name in ("bf16", "floor")}
        yield Row(labels, figures | {"first token, ms": first * 1e3, "all, s": whole}, ratios)

    length = 8192 // (16 if options.device == "cpu" else 1)
    timers = {"bf16 in transformers": functools.partial(by_generate, dense, length, 1)}
    nybble.accelerate(model)
    timers["nybble"] = functools.partial(by_generate, model, length, 1)
    times = {name: 1e3 * seconds for name, seconds in harness.take_turns(timers, rounds=3).items()}
    ratio = times["bf16 in transformers"] / times["nybble"]
    yield Row({"work": f"the first token after {length}, ms"}, times, {"x bf16": ratio})

    timers = {"nybble.stream": lambda: timed(model, tokenizer, ["w1 " * 16])[2]}
    timers["accelerated"] = functools.partial(by_generate, model, 16, NEW_TOKENS)
    rates = {name: NEW_TOKENS / x for name, x in harness.take_turns(timers, rounds=3).items()}
    ratio = rates["accelerated"] / rates["nybble.stream"]
    yield Row({"work": "a whole call, tokens/s"}, rates, {"x nybble.stream": ratio})
