"""An AdamW8bit step beside bitsandbytes' and PyTorch's fused AdamW."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import torch

import nybble

import harness
from report import Row, speedups

# Tensors, values in each, and their dtype.
WORK = {
    "cuda": [
        (16, 1 << 24, torch.bfloat16),
        (16, 1 << 24, torch.float32),
        (448, 1 << 16, torch.bfloat16),
        (448, 3 << 17, torch.bfloat16),  # as rank-64 adapters of an 8B model
    ],
    "cpu": [
        (1, 1 << 24, torch.float32),
        (1, 1 << 24, torch.bfloat16),
        (448, 1 << 14, torch.float32),
    ],
}


def step_of(factory: Any, grads: list[torch.Tensor]) -> harness.Call:
    """A capturable optimizer's step is replayed as a graph."""
    params = [torch.nn.Parameter(torch.randn_like(grad)) for grad in grads]
    optimizer = factory(params)
    # Changing gradients first, so that the state holds the spread of codes that training gives.
    for shift in range(3, -1, -1):
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.roll(shift) if shift else grad
        optimizer.step()
    if not getattr(optimizer, "capturable", False):
        return optimizer.step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return lambda keeping=optimizer: graph.replay()


def paged_out(params: list[torch.Tensor]) -> torch.optim.Optimizer:
    optimizer = nybble.optim.PagedAdamW8bit(params)
    optimizer.page_out()
    return optimizer


def rows(options: argparse.Namespace) -> Iterator[Row]:
    device, bnb = torch.device(options.device), harness.peer()
    factories = {
        "nybble": nybble.optim.AdamW8bit,
        "nybble 4-bit": getattr(nybble.optim, "AdamW4bit", None),
        "fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    }
    if bnb is not None:
        factories["bnb"] = bnb.optim.AdamW8bit
    if device.type != "cpu":
        # A paged optimizer would leave room for what earlier benchmarks have allocated.
        torch.get_device_module(device).reset_peak_memory_stats(device)
        factories["nybble paged"] = nybble.optim.PagedAdamW8bit
    if device.type == "cuda" and factories["nybble 4-bit"]:  # which the first release lacks too
        factories["nybble graph"] = functools.partial(nybble.optim.AdamW8bit, capturable=True)
    if options.paged:
        factories["nybble paged out"] = paged_out
    for tensors, size, dtype in WORK["cpu" if device.type == "cpu" else "cuda"]:
        grads = [torch.randn(size, dtype=dtype, device=device) for _ in range(tensors)]
        steps = {name: step_of(factory, grads) for name, factory in factories.items() if factory}
        for threads in harness.thread_counts(options):
            timers = {name: harness.wall_timer([step], 0.1) for name, step in steps.items()}
            times = harness.take_turns(timers, rounds=7)
            work = f"{tensors} x {size >> 10}k {str(dtype).removeprefix('torch.')}"
            ratios = speedups(times, "fused AdamW", "bnb")
            ratios |= speedups(times, "fused AdamW", of="nybble graph")
            yield Row({"work": work, **threads}, times, ratios)
