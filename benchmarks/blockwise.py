"""Time quantizing and dequantizing, NF4 and 8-bit, beside bitsandbytes and a plain copy.

Times are microseconds a call. "of copy" is the bytes read and written a second, over a copy's.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import nybble

import harness

SHAPES = {"cpu": (4096, 4096), "cuda": (14336, 4096)}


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


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    device, bnb, results = torch.device(options.device), harness.peer(), harness.Results()
    harness.describe_machine(device)
    on_cpu = device.type == "cpu"
    dtype = torch.float32 if on_cpu else torch.bfloat16
    tensors = [torch.randn(SHAPES[device.type], device=device, dtype=dtype) for _ in range(4)]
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
            if bnb is not None:
                ratios["x bnb"] = times["bnb"] / times["nybble"]
            results.add({"work": work} | labels, times, ratios)
    results.save(options.json)


if __name__ == "__main__":
    main()
