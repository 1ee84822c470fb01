"""Eager `generate` and a LoRA step of transformers and peft, in bf16 and on both libraries."""

import argparse
import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import nybble

import harness
import llama
from report import Row, speedups

PROMPT_TOKENS, DECODING_STEPS, TRAINING_TOKENS = 16, 16, 2048
TURNS = 7  # many short ones, because the speed of a shared host drifts
# The adapters' dtype, and whether autocast is on. peft's default is the first, and `Trainer` with
# `bf16=True` makes it the second.
TRAININGS = {
    "fp32 adapters": (torch.float32, False),
    "fp32 adapters, autocast": (torch.float32, True),
    "bf16 adapters": (torch.bfloat16, False),
}


class Clock(list[float]):
    """A streamer that notes when the prompt and each token come."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


class Contender:
    """A model, and the GPU memory that it would take alone. `library` is None for bf16."""

    def __init__(self, build: Callable[[], Any], library: Any) -> None:
        self.library, self.held, self.peak = library, 0, 0
        with self.accounting():
            self.model = build()

    @contextlib.contextmanager
    def accounting(self) -> Iterator[None]:
        others = torch.cuda.memory_allocated() - self.held
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        yield
        self.held = torch.cuda.memory_allocated() - others
        self.peak = torch.cuda.max_memory_allocated() - others

    def tokens(self, *shape: int) -> torch.Tensor:
        return torch.randint(self.model.config.vocab_size, shape, device=self.model.device)

    def decoding_milliseconds(self, batch: int) -> float:
        prompt, clock = self.tokens(batch, PROMPT_TOKENS), Clock()
        settings = {"max_new_tokens": 1 + DECODING_STEPS, "streamer": clock}
        with self.accounting():
            self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
        return 1e3 * statistics.median(end - start for start, end in itertools.pairwise(clock[1:]))

    def add_adapters(self, **targets: Any) -> None:
        import bitsandbytes
        import peft

        # As if the library stood in for bitsandbytes, which one process can have only once.
        layer = (self.library or bitsandbytes).nn.Linear4bit
        with mock.patch.object(bitsandbytes.nn, "Linear4bit", layer), self.accounting():
            config = peft.LoraConfig(r=16, **targets or {"target_modules": "all-linear"})
            self.model = peft.get_peft_model(self.model, config).train()

    def start_training(self, dtype: torch.dtype, autocasts: bool) -> None:
        self.autocasts = autocasts
        adapters = [param for param in self.model.parameters() if param.requires_grad]
        fused = functools.partial(torch.optim.AdamW, fused=True)
        with self.accounting():
            for param in adapters:
                param.data = param.data.to(dtype)
            self.optimizer = (self.library.optim.AdamW8bit if self.library else fused)(adapters)

    def train(self, length: int = TRAINING_TOKENS) -> None:
        tokens = self.tokens(1, length)
        with self.accounting():
            with torch.autocast(tokens.device.type, torch.bfloat16, self.autocasts):
                loss = self.model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            del loss  # its graph keeps the embeddings, which would count again at each step
            self.optimizer.step()
            self.optimizer.zero_grad()


def rows(options: argparse.Namespace) -> Iterator[Row]:
    if (bnb := harness.peer()) is None:
        nybble.compat.install()
    contenders = {"bf16": Contender(functools.partial(llama.dense, options.device), None)}
    for name, library in ({"nybble": nybble} | ({"bnb": bnb} if bnb else {})).items():
        build = functools.partial(llama.quantized, contenders["bf16"].model, library)
        contenders[name] = Contender(build, library)

    def row(work: str, times: dict[str, float]) -> Row:
        peaks = {f"{name} peak GB": item.peak / 1e9 for name, item in contenders.items()}
        ratios = speedups(times, "bf16", "bnb") | speedups(times, "bf16", of="bnb")
        return Row({"work": work}, times | peaks, ratios)

    for batch in (1, 16):
        timers = {
            name: functools.partial(contender.decoding_milliseconds, batch)
            for name, contender in contenders.items()
        }
        yield row(f"generate, batch {batch}", harness.take_turns(timers, TURNS))

    for contender in contenders.values():
        contender.add_adapters()
    for training, settings in TRAININGS.items():
        for contender in contenders.values():
            contender.start_training(*settings)
        timers = {name: harness.wall_timer([item.train], 0) for name, item in contenders.items()}
        times = {name: value / 1e3 for name, value in harness.take_turns(timers, TURNS).items()}
        yield row(f"LoRA on {TRAINING_TOKENS} tokens, {training}", times)
