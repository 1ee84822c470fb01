"""The host's time for one eager call of a layer at batch 1, beside that of `nn.Linear`.

A GPU's work is only queued, and the CPU's layer is so small that its arithmetic hardly counts.
"""

import argparse
import functools
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import nybble

import harness
from report import Row, speedups

CALLS = 100  # few enough that a GPU's queue never fills
ROUNDS = 201


def microseconds(layer: nn.Module, x: Tensor) -> float:
    if not x.is_cpu:
        torch.accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        layer(x)
    return (time.perf_counter() - start) / CALLS * 1e6


@torch.no_grad()
def rows(options: argparse.Namespace) -> Iterator[Row]:
    width, dtype = (64, torch.float32) if options.device == "cpu" else (4096, torch.bfloat16)
    sizes = width, width, False
    layers = {
        "nn.Linear": nn.Linear(*sizes),
        "NF4": nybble.nn.LinearNF4(*sizes, compress_statistics=True),
        "int8": nybble.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0),
    }
    x = torch.randn(1, width, device=options.device, dtype=dtype)
    timers = {
        name: functools.partial(microseconds, layer.to(options.device, dtype).eval(), x)
        for name, layer in layers.items()
    }
    times = harness.take_turns(timers, ROUNDS)
    ratios = speedups(times, "nn.Linear", of="NF4") | speedups(times, "nn.Linear", of="int8")
    yield Row({"weight": f"{width} x {width}", "batch": 1}, times, ratios)
