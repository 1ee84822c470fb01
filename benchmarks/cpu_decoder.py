"""The decoder on the CPU, beside llama.cpp's Q4_0 on the same threads.

llama.cpp is left out unless it is installed, as `gguf_files.py` says.
"""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf_files
import torch

import nybble
from nybble.generation.native_decoder import NativeDecoder
from nybble.models.quantize.report import model_bytes

import harness
from decoder import copy_bandwidth
from report import Row

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B")]
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, NEW_TOKENS = 512, 32

Timer = Callable[[int, int], float]  # of a prompt's length and of the new tokens


def llama_cpp_timer(path: Path) -> Timer:
    """It only evaluates given tokens, as llama-bench does, so it pays for no sampling."""
    llama = harness.peer("llama_cpp")
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = 1024
    context = llama.llama_init_from_model(model, settings)

    def evaluate(count: int) -> None:
        tokens = (llama.llama_token * count)(*range(100, 100 + count))
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, count)):
            raise RuntimeError("llama.cpp could not evaluate the tokens")

    def timer(length: int, new_tokens: int) -> float:
        llama.llama_set_n_threads(context, *[torch.get_num_threads()] * 2)
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        times = [time.perf_counter()]
        for count in (length, *[1] * (new_tokens - 1)):
            evaluate(count)
            times.append(time.perf_counter())
        return rate_of(times, length)

    return timer


def rate_of(times: list[float], length: int) -> float:
    """From the start's time and each token's: tokens a second of the answer, or else the prompt."""
    if len(times) == 2:
        return length / (times[1] - times[0])
    return (len(times) - 2) / (times[-1] - times[1])


class Clock:
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: torch.Tensor) -> None:
        self.times += [time.perf_counter()] if tokens.dim() == 1 else []

    def end(self) -> None:
        pass


def by_generate(model: Any, length: int, new_tokens: int) -> float:
    ids, clock = torch.arange(100, 100 + length)[None], Clock()
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return rate_of(clock.times, length)


@contextlib.contextmanager
def a_busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            yield from rows_of(name, Path(folder, "q4_0.gguf"), options)


def rows_of(name: str, gguf: Path, options: argparse.Namespace) -> Iterator[Row]:
    timers: dict[str, Timer] = {}
    if harness.peer("llama_cpp"):
        floats = nybble.load_model(name, None, "cpu", quiet=True, dtype=torch.float16)
        gguf_files.write(floats.model, "Q4_0", gguf)
        del floats
        timers["Q4_0"] = llama_cpp_timer(gguf)
    for label, head in (("NF4, int8 head", "int8"), ("NF4", None)):
        model = nybble.load_model(name, "nf4", "cpu", True, embeddings=head, dtype="auto").model
        nybble.accelerate(model)
        timers[label] = functools.partial(by_generate, model)

    works = {"decode": (16, NEW_TOKENS), "prompt": (PROMPT, 1)}
    for threads in harness.thread_counts(options):
        is_full = threads["threads"] == len(os.sched_getaffinity(0))
        for work, sizes in works.items():
            calls = {label: functools.partial(timer, *sizes) for label, timer in timers.items()}
            rates = harness.take_turns(calls, rounds=5)
            ours = {label: rate for label, rate in rates.items() if label != "Q4_0"}
            ratios = {f"{x} / Q4_0": ours[x] / rates["Q4_0"] for x in ours if "Q4_0" in rates}
            if work == "decode":
                rates["floor"] = copy_bandwidth("cpu") / model_bytes(model)
            if is_full:
                with a_busy_core():
                    busy = harness.take_turns({"NF4": calls["NF4"]}, rounds=3)["NF4"]
                ratios["NF4, idle / a core busy"] = rates["NF4"] / busy
            yield Row({"model": name.split("/")[1], "work": work} | threads, rates, ratios)


def memory_rows(options: argparse.Namespace) -> Iterator[Row]:
    """The peak resident memory of `nybble generate`, with the pages of files that it maps."""
    command, name = [sys.executable, "-m", "nybble"], MODELS[-1]
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "nf4")
        quantizing = ["quantize", name, str(folder), "--method", "absmax", "--device", "cpu"]
        subprocess.run([*command, *quantizing], check=True, capture_output=True)
        stored = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e9
        for source, model in {"an NF4 folder": str(folder), "the bf16 checkpoint": name}.items():
            generating = ["generate", model, "Why is the sky blue?", "--device", "cpu"]
            child = subprocess.Popen([*command, *generating], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            if status:
                raise RuntimeError(f"`nybble generate` failed on {model}")
            figures = {"stored": stored, "peak": usage.ru_maxrss * 1024 / 1e9}
            yield Row({"model": name.split("/")[1], "from": source}, figures, {})


def mixture_rows(options: argparse.Namespace) -> Iterator[Row]:
    models = {"fp32": nybble.load_model(MIXTURE, None, "cpu", True).model}
    for label, dtype in (("NF4", None), ("NF4, decoder", "auto")):
        models[label] = nybble.load_model(MIXTURE, "nf4", "cpu", True, experts=True, dtype=dtype)[0]
    nybble.accelerate(models["NF4, decoder"])
    for threads in harness.thread_counts(options):
        for work, sizes in {"decode": (16, NEW_TOKENS), "prompt": (PROMPT, 1)}.items():
            calls = {x: functools.partial(by_generate, models[x], *sizes) for x in models}
            rates = harness.take_turns(calls, rounds=3)
            ratios = {f"{x} / fp32": rates[x] / rates["fp32"] for x in rates if x != "fp32"}
            yield Row({"work": work} | threads, rates, ratios)


@torch.no_grad()
def error_rows(options: argparse.Namespace) -> Iterator[Row]:
    """What the decoder's roundings cost, beside what NF4 costs: in 32 steps after 8 prompts."""
    name = MODELS[0]
    dense, tokenizer, _ = nybble.load_model(name, None, "cpu", True)
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    ids = torch.tensor(tokenizer(" ".join(text.split())).input_ids)
    layers = nybble.load_model(name, "nf4", "cpu", True).model
    model = nybble.load_model(name, "nf4", "cpu", True, dtype="auto").model

    def divergence(logits: torch.Tensor, expected: torch.Tensor) -> float:
        found, wanted = logits.log_softmax(-1), expected.log_softmax(-1)
        return 1e3 * (wanted.exp() * (wanted - found)).sum(-1).mean().item()

    for length in (64, 200):
        windows, logits = ids[: 8 * (length + 32)].view(8, -1), []
        for row in windows:
            decoder = NativeDecoder(model, nybble.Cache())
            decoder.start([row[:length].tolist()], 33)
            logits.append(decoder.read_prompts())
            for token in row[length:]:
                decoder.tokens.fill_(token)
                logits.append(decoder.step())
                decoder.lengths += 1
        exact, floats = (
            x(windows, logits_to_keep=33).logits.flatten(0, 1) for x in (layers, dense)
        )
        figures = {"NF4, from floats": divergence(exact, floats)}
        figures["decoder, from NF4"] = divergence(torch.cat(logits), exact)
        yield Row({"model": name.split("/")[1], "prompt": length}, figures, {})
