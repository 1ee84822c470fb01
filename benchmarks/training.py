"""Training steps on a model of Llama-3-8B's shape, beside bitsandbytes with and without Liger."""

import argparse
import contextlib
import functools
import gc
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from transformers.models.llama import modeling_llama

import nybble
from nybble.formats.weights import NF4
from nybble.training import eight_bit

import harness
import llama
from dropin import TRAINING_TOKENS, Contender
from report import Row, speedups

CASES = [(512, False), (2048, False), (2048, True), (8192, True)]  # tokens, and checkpointing
LONGEST, LONGEST_CAP, FULL_CAP = 80_000, 24e9, 32e9


@contextlib.contextmanager
def capped(size: float) -> Iterator[None]:
    """Let PyTorch reserve no more than `size` bytes of the GPU."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class WithLiger(Contender):
    """Liger changes transformers' Llama for all models, so that holds only during a step."""

    def add_adapters(self, **targets: Any) -> None:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        with mock.patch.dict(vars(modeling_llama)):
            apply_liger_kernel_to_llama(model=self.model)
            self.changes = dict(vars(modeling_llama))
        super().add_adapters(**targets)

    def train(self, length: int = TRAINING_TOKENS) -> None:
        with mock.patch.dict(vars(modeling_llama), self.changes):
            super().train(length)


def contender_of(dense: Any, library: Any, kind: Any = Contender, **accelerating: Any) -> Any:
    contender = kind(functools.partial(llama.quantized, dense, library), library)
    contender.add_adapters()
    contender.start_training(torch.float32, True)
    if accelerating:
        nybble.accelerate(contender.model, **accelerating)
    return contender


def qlora_rows(options: argparse.Namespace) -> Iterator[Row]:
    dense, bnb = llama.dense(options.device), harness.peer()
    contenders = {"bnb": contender_of(dense, bnb)}
    if harness.peer("liger_kernel"):
        contenders["bnb + Liger"] = contender_of(dense, bnb, WithLiger)
    contenders["nybble"] = contender_of(dense, nybble, compute=None)
    contenders["FP8"] = contender_of(dense, nybble, compute="fp8")
    offloading = contender_of(dense, nybble, offload=True)
    del dense
    gc.collect()
    gc.freeze()  # else a collection would walk all the models, and one contender would pay
    for length, checkpoints in CASES:
        timers = {}
        contenders |= {"offloading": offloading} if length == CASES[-1][0] else {}
        for name, contender in contenders.items():
            if checkpoints:
                contender.model.gradient_checkpointing_enable()
            timers[name] = harness.wall_timer([functools.partial(contender.train, length)], 0)
        times = {name: value / 1e3 for name, value in harness.take_turns(timers, 5).items()}
        peaks = {f"{name} peak GB": item.peak / 1e9 for name, item in contenders.items()}
        ratios = speedups(times, "bnb", "bnb + Liger") | speedups(times, "bnb", of="FP8")
        yield Row({"tokens": length, "checkpointed": checkpoints}, times | peaks, ratios)


def longest_rows(options: argparse.Namespace) -> Iterator[Row]:
    contender = contender_of(llama.dense(options.device), nybble, offload=True)
    contender.model.gradient_checkpointing_enable()
    contender.train(512)
    if not harness.is_rehearsal:
        with capped(LONGEST_CAP):
            start = time.perf_counter()
            contender.train(LONGEST)
            torch.cuda.synchronize()
            figures = {"s": time.perf_counter() - start, "peak GB": contender.peak / 1e9}
        yield Row({"tokens": LONGEST, "cap, GB": LONGEST_CAP / 1e9}, figures, {})


def full_rows(options: argparse.Namespace) -> Iterator[Row]:
    """All weights are trained."""
    model = llama.dense(options.device).train()
    model.gradient_checkpointing_enable()
    nybble.accelerate(model)
    optimizer = nybble.optim.AdamW4bit(model.parameters(), 1e-5, step_in_backward=True)
    tokens = torch.randint(model.config.vocab_size, (1, 2048), device=model.device)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()

    with capped(FULL_CAP):
        times = harness.take_turns({"ms": harness.wall_timer([step], 0)}, 3)
        figures = {"ms": times["ms"] / 1e3, "peak GB": torch.cuda.max_memory_allocated() / 1e9}
    yield Row({"tokens": tokens.numel(), "cap, GB": FULL_CAP / 1e9}, figures, {})


def eight_bit_rows(options: argparse.Namespace) -> Iterator[Row]:
    """One layer, with large batches."""
    dense = torch.randn(14336, 4096, dtype=torch.bfloat16, device=options.device)
    weight = NF4(64, 256).quantize(dense)
    weights = [weight.map(torch.clone) for _ in range(harness.copies_for(weight.codes.nbytes))]
    layers = {
        "bf16": harness.dense_layers(dense),
        "NF4": [lambda x, w=w: nybble.ops.linear(x, w, None, True) for w in weights],
    }
    for compute in eight_bit.COMPUTES:
        layers[compute] = [
            lambda x, w=w, kind=compute: eight_bit.product(x, (w,), True, kind) for w in weights
        ]
    for batch in options.batches or (256, 512, 1024, 2048, 4096):
        x = dense.new_empty(batch, dense.shape[1]).normal_()
        calls = {name: harness.calls(each, x) for name, each in layers.items()}
        times = harness.measure(calls, dense.device)
        ratios = {f"{name} x bf16": times["bf16"] / times[name] for name in list(times)[1:]}
        yield Row({"batch": batch}, times, ratios)
