"""Training on the CPU: the gradient of a 4-bit layer's input, and whole QLoRA steps."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

import nybble
from nybble import ops
from nybble.formats.weights import NF4

import harness
from convergence import TUNING_TOKENS, reference_text
from report import Row, speedups

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE, _MIXTURE_STEPS = "ibm-granite/granite-3.1-1b-a400m-instruct", 20
CPU = torch.device("cpu")


def gradient_rows(options: argparse.Namespace) -> Iterator[Row]:
    for shape in options.shape or [(4096, 4096), (1536, 576)]:
        weight = NF4(64, 256).quantize(torch.randn(shape))
        weights = [weight.map(torch.clone) for _ in range(harness.copies_for(weight.codes.nbytes))]
        cases = itertools.product(("float32", "bfloat16"), options.batches or (1, 4, 8, 16, 64))
        for (dtype, batch), threads in (
            (x, t) for x in cases for t in harness.thread_counts(options)
        ):
            calls = {}
            for name, transpose in (("forward", True), ("gradient", False)):
                x = torch.randn(batch, shape[transpose], dtype=getattr(torch, dtype))
                calls[name] = [
                    functools.partial(ops.linear, x, w, None, transpose) for w in weights
                ]
            times = harness.measure(calls, CPU)
            labels = {"weight": harness.size_of(weight), "dtype": dtype, "batch": batch} | threads
            yield Row(labels, times, {"gradient / forward": times["gradient"] / times["forward"]})


def trainer_of(quant: str | None, accelerates: bool) -> Any:
    import peft

    model = nybble.load_model(MODEL, quant, CPU, quiet=True).model
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    if accelerates:
        nybble.accelerate(model)
    kind = nybble.optim.AdamW8bit if quant else functools.partial(torch.optim.AdamW, fused=True)
    optimizer = kind([x for x in model.parameters() if x.requires_grad])

    def step(tokens: torch.Tensor) -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def step_rows(options: argparse.Namespace) -> Iterator[Row]:
    steps = {
        "fp32 LoRA": trainer_of(None, False),
        "QLoRA": trainer_of("nf4", False),
        "nybble": trainer_of("nf4", True),
    }
    for threads in harness.thread_counts(options):
        for length in options.batches or (32, 256, 1024):
            tokens = torch.randint(100, 40_000, (1, length))
            timers = {
                name: harness.wall_timer([functools.partial(step, tokens)], 0)
                for name, step in steps.items()
            }
            times = {name: x / 1e3 for name, x in harness.take_turns(timers, 5).items()}
            yield Row({"tokens": length} | threads, times, speedups(times, "fp32 LoRA", "QLoRA"))


def mixture_rows(options: argparse.Namespace) -> Iterator[Row]:
    """A short fine-tune of a real mixture's packed experts."""
    import peft

    model, tokenizer, _ = nybble.load_model(MIXTURE, "nf4", CPU, experts=True, quiet=True)
    tokens = torch.tensor(tokenizer(reference_text().decode(), verbose=False).input_ids)
    windows = tokens.unfold(0, TUNING_TOKENS, TUNING_TOKENS)[:, None]
    training, held_out = windows.tensor_split([len(windows) * 9 // 10])
    torch.manual_seed(0)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=[], target_parameters=targets)
    )
    optimizer = nybble.optim.AdamW8bit([x for x in model.parameters() if x.requires_grad], 1e-3)

    @torch.no_grad()
    def held_out_loss() -> float:
        return model(held_out[::16, 0], labels=held_out[::16, 0]).loss.item()

    before = held_out_loss()
    for batch in training[torch.randint(len(training), (_MIXTURE_STEPS,))]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    yield Row({"steps": _MIXTURE_STEPS}, {"before": before, "after": held_out_loss()}, {})
