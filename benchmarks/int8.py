"""The LLM.int8 layer, at threshold 6, beside bitsandbytes and the unquantized layer.

The input has 8 outlier columns; in "all outliers" every column is one.
"""

import argparse
import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import nybble

import harness
from report import Row, speedups

CPU_BATCHES, GPU_BATCHES = [1, 16, 256], [1, 16, 64, 256, 4096]
OUTLIER_COLUMNS = 8

# It reports a cast at every call with float32 input.
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)


def int8_layers(library: Any, weight: Tensor) -> list[Any]:
    rows, columns = weight.shape
    layer = library.nn.Linear8bitLt(columns, rows, False, False, threshold=6.0, device="meta")
    layer.weight = library.nn.Int8Params(weight.cpu(), requires_grad=False).to(weight.device)
    return [copy.deepcopy(layer).eval() for _ in range(harness.copies_for(weight.numel()))]


@torch.no_grad()
def rows(options: argparse.Namespace, shape: tuple[int, int]) -> Iterator[Row]:
    device, on_cpu, bnb = torch.device(options.device), options.device == "cpu", harness.peer()
    baseline, dtype = ("fp32", torch.float32) if on_cpu else ("fp16", torch.float16)
    weight = torch.randn(shape, device=device, dtype=dtype) * 0.02
    dense, ours = harness.dense_layers(weight), int8_layers(nybble, weight)
    theirs = None if bnb is None else int8_layers(bnb, weight)

    for threads in harness.thread_counts(options):
        for batch in options.batches or (CPU_BATCHES if on_cpu else GPU_BATCHES):
            x = torch.randn(batch, shape[1], device=device, dtype=dtype)
            x[:, torch.randperm(shape[1])[:OUTLIER_COLUMNS]] += 20
            contenders = {
                baseline: harness.calls(dense, x),
                "nybble": harness.calls(ours, x),
                "all outliers": harness.calls(ours, x + 20),
            }
            if not on_cpu:
                contenders["eager"] = contenders["nybble"]
            if theirs is not None:
                contenders["bnb"] = harness.calls(theirs, x)
            # bitsandbytes waits for the host, so no graph can hold it.
            times = harness.measure(contenders, device, eager=["eager", "bnb"])
            ratios = speedups(times, baseline) | speedups(times, baseline, of="all outliers")
            ratios |= speedups(times, "bnb", of="nybble" if on_cpu else "eager")
            yield Row({"weight": harness.size_of(weight), **threads, "batch": batch}, times, ratios)
