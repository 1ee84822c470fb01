"""Timing and reporting that the benchmarks share."""

import argparse
import functools
import importlib
import json
import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from nybble.ops.selection import backend_for, load_backend

from report import Row, cells_of, markdown

Call = Callable[[], Any]

# Each contender cycles through this many bytes of weights, so that none comes from a cache.
WORKING_SET = 200 << 20
_MAX_COPIES = 128
_CPU_TURNS, _GPU_TURNS = 9, 31  # a GPU at its power limit changes its clock from turn to turn

is_rehearsal = False  # in which kernels are compiled, and times are thrown away


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    gpus = [kind for kind in ("cuda", "xpu") if torch.get_device_module(kind).is_available()]
    options.add_argument("--device", default=[*gpus, "cpu"][0])
    options.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="on the CPU")
    options.add_argument("--json", type=Path, help="also write the rows to this file")
    return options


@functools.cache
def peer(name: str = "bitsandbytes") -> Any:
    """Return the library, or None if it cannot be imported."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        print(f"{name} is left out: {error}", flush=True)
        return None


def copies_for(size: int) -> int:
    return min(max(2, -(-WORKING_SET // size)), _MAX_COPIES)


def calls(layers: Sequence[Any], x: torch.Tensor) -> list[Call]:
    return [functools.partial(layer, x) for layer in layers]


def size_of(weight: torch.Tensor) -> str:
    return " x ".join(map(str, weight.shape))


def dense_layers(weight: torch.Tensor) -> list[Any]:
    linear = torch.nn.functional.linear
    return [
        functools.partial(linear, weight=weight.clone()) for _ in range(copies_for(weight.nbytes))
    ]


def thread_counts(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Set each number of threads in turn, and yield its label. A GPU gets one turn."""
    if options.device != "cpu":
        yield {}
        return
    for threads in options.threads:
        torch.set_num_threads(threads)
        yield {"threads": threads}


@functools.cache
def machine(device: torch.device) -> str:
    module = torch.get_device_module(device)
    name = platform.machine() if device.type == "cpu" else module.get_device_name(device)
    kernels = load_backend(backend_for("matmul_4bit", device.type)).description
    if device.type == "cuda" and (architecture := os.environ.get("NYBBLE_GPU_ARCH")):
        name += f" as {architecture}"
    return f"{name}; PyTorch {torch.__version__}; {kernels}"


def describe_machine(device: torch.device) -> None:
    print(machine(device))


def measure(
    contenders: dict[str, Sequence[Call]], device: torch.device, eager: Collection[str] = ()
) -> dict[str, float]:
    """Return each contender's median microseconds for one call.

    The contenders take turns, so that a drift in clock speed reaches all of them. On CUDA their
    calls are replayed as graphs, which leaves out the host's time, unless they are `eager`.
    """
    times = take_turns(
        {
            name: _graph_timer(calls)
            if device.type == "cuda" and name not in eager
            else wall_timer(calls, 0.01 if device.type == "cuda" else 0.05)
            for name, calls in contenders.items()
        },
        rounds=_GPU_TURNS if device.type == "cuda" else _CPU_TURNS,
    )
    torch.cuda.empty_cache()  # each graph has had a pool of its own
    return times


def take_turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The order changes, because a GPU's clock depends on how hard it has just worked."""
    turns = range(1 if is_rehearsal else rounds)
    orders = (random.Random(turn).sample(list(timers), len(timers)) for turn in turns)
    samples = [{name: timers[name]() for name in order} for order in orders]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}


def wall_timer(calls: Sequence[Call], budget: float) -> Callable[[], float]:
    """Time calls in rotation for about `budget` seconds, waiting for the GPU at the ends."""
    has_gpu = torch.cuda.is_initialized() or torch.xpu.is_initialized()
    synchronize = torch.accelerator.synchronize if has_gpu else lambda: None
    for call in calls:
        call()
    position = 0

    def timer() -> float:
        nonlocal position
        synchronize()
        first, start = position, time.perf_counter()
        while position == first or time.perf_counter() - start < budget:
            calls[position % len(calls)]()
            position += 1
        synchronize()
        return (time.perf_counter() - start) / (position - first) * 1e6

    return timer


def _graph_timer(calls: Sequence[Call]) -> Callable[[], float]:
    repeated = [*calls] * -(-12 // len(calls))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        graph.capture_begin()
        for call in repeated:
            call()
        graph.capture_end()

    def timer() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # also keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(repeated)

    return timer


class Results:
    """Prints rows as Markdown tables while they are measured, and keeps them."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []

    def add(
        self, labels: dict[str, Any], times: dict[str, float], ratios: dict[str, float]
    ) -> None:
        cells = cells_of(Row(labels, times, ratios))
        lines = markdown([cells])
        is_new = not self.rows or list(self.rows[-1]) != list(cells)
        print(*(["", *lines] if is_new else lines[-1:]), sep="\n", flush=True)
        self.rows.append(labels | times | ratios)

    def save(self, path: Path | None) -> None:
        if path is not None:
            path.write_text(json.dumps(self.rows, indent=1))
