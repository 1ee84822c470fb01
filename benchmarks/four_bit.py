"""Time the NF4 layer beside bitsandbytes, the unquantized layer and PyTorch's int4 kernel.

Times are microseconds a call. A ratio is the other's time over nybble's: above 1, nybble is faster.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

import nybble

import harness

SHAPES = {"cpu": [(4096, 4096)], "cuda": [(14336, 4096), (4096, 14336)]}
BATCHES = {"cpu": [1, 16, 256], "cuda": [1, 4, 8, 16, 32, 64, 128, 256, 4096]}
BLOCKSIZE = 64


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


def contenders_for(weight: Tensor, bnb: Any) -> dict[str, tuple[list[Any], torch.dtype]]:
    """Return the copies of each contender, and the dtype of its input."""
    dtype = weight.dtype
    found = {
        "unquantized": (harness.dense_layers(weight), dtype),
        "nybble": (quantized_layers(nybble, weight, False, dtype), dtype),
        "nested": (quantized_layers(nybble, weight, True, dtype), dtype),
    }
    if dtype != torch.bfloat16:
        found["nested, bf16 in"] = (
            quantized_layers(nybble, weight, True, torch.bfloat16),
            torch.bfloat16,
        )
    if bnb is not None:
        found["bnb"] = quantized_layers(bnb, weight, False, dtype), dtype
        found["bnb nested"] = quantized_layers(bnb, weight, True, dtype), dtype
    return found | {"torch int4": (int4_products(weight), torch.bfloat16)}


def ratios_of(times: dict[str, float]) -> dict[str, float]:
    ratios = {
        f"x unquantized ({name})": times["unquantized"] / times[name]
        for name in ("nybble", "nested", "nested, bf16 in")
        if name in times
    }
    if "bnb" in times:
        ratios["x bnb"] = times["bnb"] / times["nybble"]
        ratios["x bnb (nested)"] = times["bnb nested"] / times["nested"]
    return ratios


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--batches", type=int, nargs="+")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("OUT", "IN"))
    options = parser.parse_args()
    device, bnb, results = torch.device(options.device), harness.peer(), harness.Results()
    harness.describe_machine(device)
    on_cpu = device.type == "cpu"

    for rows, columns in options.shape or SHAPES[device.type]:
        weight = torch.randn(rows, columns, device=device).to(
            torch.float32 if on_cpu else torch.bfloat16
        )
        contenders = contenders_for(weight, bnb)
        for threads in harness.thread_counts(options):
            labels = {"weight": f"{rows} x {columns}"} | threads
            for batch in options.batches or BATCHES[device.type]:
                x = torch.randn(batch, columns, device=device)
                calls = {
                    name: [functools.partial(layer, x.to(dtype)) for layer in layers]
                    for name, (layers, dtype) in contenders.items()
                }
                times = harness.measure(calls, device)
                results.add(labels | {"batch": batch}, times, ratios_of(times))
    results.save(options.json)


if __name__ == "__main__":
    main()
