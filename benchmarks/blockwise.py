"""Quantizing and dequantizing, NF4 and 8-bit, beside bitsandbytes and a plain copy.

"of copy" is the bytes read and written a second, over a copy's.
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import nybble

import harness
from report import Row, speedups

CPU_WORK, GPU_WORK = ((4096, 4096), torch.float32), ((14336, 4096), torch.bfloat16)


def formats(library: Any) -> Iterator[tuple[str, Any, Any]]:
    api = library.functional
    for nested in (False, True):
        suffix = ", nested" if nested else ""
        quantize = functools.partial(
            api.quantize_4bit, quant_type="nf4", compress_statistics=nested
        )
        yield f"NF4{suffix}", quantize, api.dequantize_4bit
    yield "8-bit", api.quantize_blockwise, api.dequantize_blockwise


def calls_of(library: Any, tensors: list[Tensor]) -> dict[str, list[harness.Call]]:
    calls = {}
    for name, quantize, dequantize in formats(library):
        calls[f"quantize {name}"] = [functools.partial(quantize, tensor) for tensor in tensors]
        calls[f"dequantize {name}"] = [
            functools.partial(dequantize, *quantize(tensor)) for tensor in tensors
        ]
    return calls


def rows(options: argparse.Namespace) -> Iterator[Row]:
    device, bnb = torch.device(options.device), harness.peer()
    shape, dtype = CPU_WORK if device.type == "cpu" else GPU_WORK
    tensors = [torch.randn(shape, device=device, dtype=dtype) for _ in range(4)]
    target, size = torch.empty_like(tensors[0]), tensors[0].nbytes

    moved = {}
    for name, quantize, _ in formats(nybble):
        codes, state = quantize(tensors[0])
        moved[name] = size + codes.nbytes + sum(tensor.nbytes for tensor in state.tensors())
    libraries = {"nybble": calls_of(nybble, tensors)}
    if bnb is not None:
        libraries["bnb"] = calls_of(bnb, tensors)
    copies = [functools.partial(target.copy_, tensor) for tensor in tensors]

    for labels in harness.thread_counts(options):
        for work in libraries["nybble"]:
            contenders = {name: calls[work] for name, calls in libraries.items()}
            # bitsandbytes' quantizers copy from the host, so no graph can hold them.
            eager = ["bnb"] if work.startswith("quantize") else []
            times = harness.measure(contenders | {"copy": copies}, device, eager)
            bandwidth = moved[work.partition(" ")[2]] / times["nybble"]
            ratios = {"of copy": bandwidth / (2 * size / times["copy"])}
            yield Row({"work": work} | labels, times, ratios | speedups(times, "bnb"))
