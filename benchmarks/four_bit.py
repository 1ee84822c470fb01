"""The NF4 layer beside the unquantized one, bitsandbytes, PyTorch's int4 kernel and GemLite."""

import argparse
import copy
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import nybble

import harness
from report import Row, speedups

CPU_BATCHES, GPU_BATCHES = [1, 16, 256], [1, 2, 4, 8, 16, 32, 64, 256, 4096]
BLOCKSIZE = 64
INT4_LIMIT = 256  # beyond this batch, PyTorch's kernel would take most of the run
# GemLite comes with tuned settings for these. For what it does not know, it tries only a few.
GEMLITE_SHAPES, GEMLITE_TRIALS = {(14336, 4096), (4096, 14336), (4096, 4096), (1024, 4096)}, 3


def quantized_layers(library: Any, weight: Tensor, nested: bool, dtype: torch.dtype) -> list[Any]:
    rows, columns = weight.shape
    layer = library.nn.LinearNF4(columns, rows, False, dtype, nested, device="meta")
    settings = {"compress_statistics": nested, "quant_type": "nf4", "requires_grad": False}
    layer.weight = library.nn.Params4bit(weight.clone(), **settings).to(weight.device)
    return [copy.deepcopy(layer).eval() for _ in range(harness.copies_for(weight.numel() // 2))]


def int4_products(weight: Tensor) -> list[Any]:
    """PyTorch's own kernel, on random codes: it takes bfloat16, and a layout of its own."""
    rows, columns = weight.shape
    if weight.is_cuda:
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=weight.device)
        packed, product = torch._convert_weight_to_int4pack(codes, 8), torch._weight_int4pack_mm
    else:
        codes = torch.randint(16, (rows, columns), dtype=torch.int32)
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        product = torch._weight_int4pack_mm_for_cpu
    scales = torch.rand(columns // BLOCKSIZE, rows, 2, dtype=torch.bfloat16, device=weight.device)

    def with_own_copy(packed: Tensor, scales: Tensor) -> Any:
        return lambda x: product(x, packed, BLOCKSIZE, scales)

    copies = harness.copies_for(weight.numel() // 2)
    return [with_own_copy(packed.clone(), scales.clone()) for _ in range(copies)]


def gemlite_layers(gemlite: Any, weight: Tensor) -> list[Any]:
    """On random codes, and for float16, for which it is tuned."""
    rows, columns = weight.shape
    codes = torch.randint_like(weight, 16, dtype=torch.uint8)
    scales = torch.rand(weight.numel() // BLOCKSIZE, 1, dtype=torch.float16, device=weight.device)
    layers = []
    for _ in range(harness.copies_for(weight.numel() // 2)):
        layer = gemlite.GemLiteLinear(4, BLOCKSIZE, columns, rows)
        layer.pack(codes, scales / 100, torch.full_like(scales, 8), None)
        layers.append(layer)
    return layers


def tuned_gemlite(weight: Tensor, batches: list[int]) -> list[Any] | None:
    """Return its layers after a short tuning, or None if it is missing or fails."""
    if (gemlite := harness.peer("gemlite")) is None:
        return None
    from triton.runtime.autotuner import Autotuner

    def few(tuner: Any, kwargs: Any, prune: Any = Autotuner.prune_configs) -> list[Any]:
        configs = list(prune(tuner, kwargs))
        return configs[:: -(-len(configs) // GEMLITE_TRIALS)]

    try:
        layers = gemlite_layers(gemlite, weight)
        with mock.patch.object(Autotuner, "prune_configs", few):
            for batch in batches:
                layers[0](weight.new_ones(batch, weight.shape[1], dtype=torch.float16))
    except Exception:
        traceback.print_exc()
        return None
    return layers


def contenders_for(weight: Tensor, batches: list[int]) -> dict[str, tuple[list[Any], torch.dtype]]:
    """Return the copies of each contender, and the dtype of its input. The first is unquantized."""
    dtype = weight.dtype
    found = {
        {torch.float32: "fp32", torch.float16: "fp16"}.get(dtype, "bf16"): (
            harness.dense_layers(weight),
            dtype,
        ),
        "nybble": (quantized_layers(nybble, weight, False, dtype), dtype),
        "nested": (quantized_layers(nybble, weight, True, dtype), dtype),
    }
    if (bnb := harness.peer()) is not None:
        found["bnb"] = quantized_layers(bnb, weight, False, dtype), dtype
        found["bnb nested"] = quantized_layers(bnb, weight, True, dtype), dtype
    if not (weight.shape[0] % 16 or weight.shape[1] % 128):
        found["torch int4"] = int4_products(weight), torch.bfloat16
    if (
        weight.is_cuda
        and weight.shape in GEMLITE_SHAPES
        and (layers := tuned_gemlite(weight, batches))
    ):
        found["GemLite"] = layers, torch.float16
    return found


@torch.no_grad()
def rows(options: argparse.Namespace, shape: tuple[int, int], dtype_name: str) -> Iterator[Row]:
    device, on_cpu = torch.device(options.device), options.device == "cpu"
    weight = torch.randn(shape, dtype=getattr(torch, dtype_name), device=device)
    batches = options.batches or (CPU_BATCHES if on_cpu else GPU_BATCHES)
    contenders = contenders_for(weight, batches)
    baseline = next(iter(contenders))
    for threads in harness.thread_counts(options):
        for batch in batches:
            x = torch.randn(batch, shape[1], device=device)
            calls = {
                name: harness.calls(layers, x.to(dtype))
                for name, (layers, dtype) in contenders.items()
                if name != "torch int4" or batch <= INT4_LIMIT
            }
            times = harness.measure(calls, device)
            ratios = speedups(times, baseline) | speedups(times, baseline, of="nested")
            ratios |= speedups(times, "bnb", "torch int4", "GemLite")
            yield Row({"weight": harness.size_of(weight), **threads, "batch": batch}, times, ratios)
