"""The products of formats with a scale for each group, against NF4's and the dense one."""

import argparse
import functools
from collections.abc import Iterator

import torch

from nybble import ops
from nybble.formats.weight import PackedWeight
from nybble.formats.weights import FP8, NF4, Int4
from nybble.formats.weights.grouped import grouped
from nybble.formats.weights.trellis import WIDTHS
from nybble.models.readers.gguf.blocks import TYPES, packed_matrix

import harness
from report import Row

BATCHES = {"cpu": [1, 4, 16, 512], "cuda": [1, 4, 16, 64, 2048]}


def weights_like(floats: torch.Tensor) -> dict[str, PackedWeight]:
    """The time does not depend on the values, so most of these have random codes."""
    rows, columns = floats.shape

    def small(*shape: int) -> torch.Tensor:
        return torch.randint(16, 48, shape, dtype=torch.uint8)

    def packed(bits: int, size: int, dtype: torch.dtype, **more: object) -> PackedWeight:
        codes = torch.randint(126, (rows, columns * bits // 8), dtype=torch.uint8)
        scales = (small(rows, columns // size) + 80 * (dtype == torch.uint8)).to(dtype)
        return grouped(floats.shape, bits, size, codes=codes, scales=scales, **more)

    zeros, order = small(rows, columns // 128) % 16, torch.randperm(columns).int()[None]
    divisors = torch.ones(rows, 1)
    weights = {
        "NF4": NF4.from_options(64, True).quantize(floats),
        "int4": Int4().quantize(floats),
        "GPTQ, AWQ": packed(4, 128, torch.float16, zero_points=zeros),
        "GPTQ, reordered": packed(4, 128, torch.float16, zero_point=8, order=order),
        "MXFP4": packed(4, 32, torch.uint8, is_float=True),
        "NVFP4": packed(4, 16, torch.float8_e4m3fn, is_float=True, divisors=divisors),
        "GPTQ, 8 bits": packed(8, 128, torch.float16, zero_point=128),
        "fp8": FP8().quantize(floats),
        "FP8, blocks": packed(8, 128, torch.float32, is_float=True),
    }
    for format in WIDTHS:
        some = format().quantize(floats[:16]).map(lambda tensor: tensor.repeat(rows // 16, 1))
        weights[format.name] = some._replace(shape=floats.shape)
    for kind in ("Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0"):
        blocks = columns // (256 if "K" in kind else 32)
        weights[kind] = packed_matrix(kind, kind, small(rows, blocks * TYPES[kind][0]))
    return {name: x.map(lambda tensor: tensor.to(floats.device)) for name, x in weights.items()}


def rows(options: argparse.Namespace, shape: tuple[int, int]) -> Iterator[Row]:
    device = torch.device(options.device)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    floats = torch.randn(shape, dtype=dtype, device=device)
    layers = {"dense": harness.dense_layers(floats)}
    for name, weight in weights_like(floats).items():
        copies = (weight.map(torch.clone) for _ in range(harness.copies_for(weight.codes.nbytes)))
        layers[name] = [functools.partial(_call, copy) for copy in copies]
    for threads in harness.thread_counts(options):
        for batch in options.batches or BATCHES.get(device.type, BATCHES["cuda"]):
            x = torch.randn(batch, shape[1], dtype=dtype, device=device)
            some = None if batch < 256 else 2  # large batches are not bound by memory
            times = harness.measure(
                {k: harness.calls(v[:some], x) for k, v in layers.items()}, device
            )
            for name in list(layers)[2:]:
                labels = {"weight": harness.size_of(floats), **threads, "batch": batch}
                ratios = {f"x {other}": times[other] / times[name] for other in ("NF4", "dense")}
                yield Row(labels | {"format": name}, {"nybble": times[name]}, ratios)


def _call(weight: PackedWeight, x: torch.Tensor) -> torch.Tensor:
    return ops.linear(x, weight, None, True)
