"""nybble's layers at batches on both sides of each size at which a kernel might change."""

import argparse
from collections.abc import Iterator

import torch
from four_bit import quantized_layers
from int8 import int8_layers

import nybble

import harness
from report import Row

BATCHES = sorted(
    {batch for bit in range(9) for batch in (1 << bit, (1 << bit) + 1, 3 << bit >> 1, 2 << bit)}
)


@torch.no_grad()
def rows(
    options: argparse.Namespace, quant: str, dtype_name: str, shapes: list[tuple[int, int]]
) -> Iterator[Row]:
    device, dtype = torch.device(options.device), getattr(torch, dtype_name)
    for shape in shapes:
        weight = torch.randn(shape, dtype=dtype, device=device)
        if quant == "int8":
            layers = int8_layers(nybble, weight)
        else:
            layers = quantized_layers(nybble, weight, True, dtype)
        calls = {
            str(batch): harness.calls(layers, weight.new_empty(batch, shape[1]).normal_())
            for batch in sorted(options.batches or BATCHES)
        }
        labels = {"format": quant, "dtype": dtype_name, "weight": harness.size_of(weight)}
        for threads in harness.thread_counts(options):
            yield Row(labels | threads, harness.measure(calls, device), {})
