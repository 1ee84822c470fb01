"""`nybble generate`: the time for a token, and for the first one."""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers

import nybble
from nybble.models.generation import Generation, generate

import harness
import llama
from report import Row, speedups

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Of the layers, and of the embeddings and the output head.
FORMATS = {
    "unquantized": (None, None),
    "nf4": ("nf4", None),
    "nf4, int8 head": ("nf4", "int8"),
    "int8": ("int8", None),
}
PROMPT_LENGTHS = [40, 41, 57, 100, 300]


def refuse(notice: str) -> None:
    raise RuntimeError(notice)


def answer(model: Any, tokenizer: Any, prompt: str, tokens: int, **options: Any) -> Generation:
    return generate(model, tokenizer, prompt, tokens, lambda _: None, on_notice=refuse, **options)


def milliseconds(*arguments: Any, **options: Any) -> float:
    return 1e3 / answer(*arguments, **options).tokens_per_second


def one_word_tokenizer() -> Any:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def smollm_rows(options: argparse.Namespace) -> Iterator[Row]:
    timers, prompt = {}, "Write a long story about a lighthouse keeper."
    for name, (quant, embeddings) in FORMATS.items():
        loaded = nybble.load_model(SMOLLM, quant, options.device, True, embeddings=embeddings)
        timer = functools.partial(milliseconds, loaded.model, loaded.tokenizer, prompt, 32)
        timers[name] = functools.partial(timer, static=False)
        timers |= {"nf4, decoder": timer} if name == "nf4" else {}
    for labels in harness.thread_counts(options):
        times, ratios = harness.take_turns(timers, rounds=5), {}
        for name in list(times)[1:]:
            ratios |= speedups(times, "unquantized", of=name)
        yield Row(labels, times, ratios)


def graph_rows(options: argparse.Namespace, compile: bool = False) -> Iterator[Row]:
    dense, work = llama.dense(options.device), (one_word_tokenizer(), "a " * 16, 112)
    timers = {
        name: functools.partial(milliseconds, model, *work, static=True, compile=compile)
        for name, model in (("bf16", dense), ("nybble", llama.quantized(dense, nybble)))
    }
    times = harness.take_turns(timers, rounds=3)
    yield Row({"work": "112 tokens after 16"}, times, speedups(times, "bf16"))


compiled_rows = functools.partial(graph_rows, compile=True)


def first_use_rows(options: argparse.Namespace) -> Iterator[Row]:
    if harness.is_rehearsal:  # which would leave kernels in the process
        return
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"], known = cache, set()

        def row(work: str, figures: dict[str, float]) -> Row:
            new = {*Path(cache).rglob("*.cubin"), *Path(cache).rglob("kernel.bin")} - known
            known.update(new)
            return Row({"work": work}, figures | {"compilations": len(new)}, {})

        dense, tokenizer, start = (
            llama.dense(options.device),
            one_word_tokenizer(),
            time.monotonic(),
        )
        model = llama.quantized(dense, nybble)
        yield row("quantizing as it loads", {"seconds": time.monotonic() - start})
        for length in PROMPT_LENGTHS:
            result = answer(model, tokenizer, "a " * length, 2)
            figures = {
                "seconds": result.first_token_seconds,
                "then to capture": result.setup_seconds,
            }
            yield row(f"the first token after {length}", figures)
