"""Time the SYCL backend beside bitsandbytes, and beside nybble's own other backend.

Times are microseconds a call. A ratio is the other's time over SYCL's: above 1, SYCL is faster.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from four_bit import quantized_layers
from optimizer import step_of
from torch import Tensor

import nybble

import harness

# The weight, its dtype, the optimizer's tensors of 16M values, the int8 product's size.
GPU_WORK = (14336, 4096), torch.bfloat16, 16, 4096
CPU_WORK = (4096, 4096), torch.float32, 1, 1024

Calls = list[harness.Call]


def on_backend(name: str, make_calls: Callable[[], Calls]) -> Calls:
    def run(call: harness.Call) -> None:
        with nybble.use_backend(name):
            call()

    with nybble.use_backend(name):
        return [functools.partial(run, call) for call in make_calls()]


def layer_calls(weight: Tensor, batch: int, library: Any) -> Calls:
    x = torch.randn_like(weight[:batch])
    layers = quantized_layers(library, weight, False, weight.dtype)
    return [functools.partial(layer, x) for layer in layers]


def product_calls(weight: Tensor, library: Any) -> Calls:
    """On the stored bytes, which bitsandbytes' layer repacks on CPUs with AVX-512 BF16."""
    x, (packed, state) = torch.randn_like(weight[:1]), library.functional.quantize_nf4(weight)
    copies = [packed.clone().t() for _ in range(harness.copies_for(packed.nbytes))]
    return [functools.partial(library.matmul_4bit, x, copy, state) for copy in copies]


def quantize_calls(weight: Tensor, kind: str, library: Any) -> Calls:
    quantize = getattr(library.functional, f"quantize_{kind}")
    return [functools.partial(quantize, weight.clone()) for _ in range(4)]


def dequantize_calls(weight: Tensor, kind: str, library: Any) -> Calls:
    dequantize = getattr(library.functional, f"dequantize_{kind}")
    return [
        functools.partial(dequantize, *call()) for call in quantize_calls(weight, kind, library)
    ]


def step_calls(weight: Tensor, tensors: int, library: Any) -> Calls:
    grads = [weight.new_empty(1 << 24).normal_() for _ in range(tensors)]
    return [step_of(library.optim.AdamW8bit, grads)]


def works(weight: Tensor, tensors: int) -> Iterator[tuple[str, Callable[[Any], Calls], bool]]:
    """Yield a name, what makes a library's calls, and whether a CUDA graph can hold them all."""
    yield "NF4 layer, batch 1", functools.partial(layer_calls, weight, 1), True
    if weight.is_cpu:
        yield "NF4 matmul_4bit, batch 1", functools.partial(product_calls, weight), True
    yield "NF4 layer, batch 4", functools.partial(layer_calls, weight, 4), True
    for name, kind in (("NF4", "nf4"), ("8-bit", "blockwise")):
        yield f"quantize {name}", functools.partial(quantize_calls, weight, kind), False
        yield f"dequantize {name}", functools.partial(dequantize_calls, weight, kind), True
    yield "AdamW8bit step", functools.partial(step_calls, weight, tensors), False


def int8_contenders(size: int, device: torch.device, backends: list[str]) -> dict[str, Calls]:
    a, b = torch.randint(-128, 128, (2, size, size), dtype=torch.int8, device=device)
    product = [functools.partial(nybble.functional.int8_linear_matmul, a, b)]
    contenders = {name: on_backend(name, lambda: product) for name in backends}
    return contenders | {"torch._int_mm": [functools.partial(torch._int_mm, a, b.T)]}


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--others", nargs="*", help="backends to compare with (default: cpu or triton)"
    )
    options = parser.parse_args()
    device, bnb, results = torch.device(options.device), harness.peer(), harness.Results()
    with nybble.use_backend("sycl"):
        harness.describe_machine(device)
    on_cpu = device.type == "cpu"
    others = ["cpu" if on_cpu else "triton"] if options.others is None else options.others
    backends = ["sycl", *others]
    shape, dtype, tensors, int8_size = CPU_WORK if on_cpu else GPU_WORK

    def report(work: str, contenders: dict[str, Calls], in_graph: bool) -> None:
        times = harness.measure(contenders, device, eager=() if in_graph else contenders)
        ratios = {f"x {name}": times[name] / times["sycl"] for name in times if name != "sycl"}
        results.add({"work": work}, times, ratios)

    for work, calls_of, in_graph in works(torch.randn(shape, device=device).to(dtype), tensors):
        ours = functools.partial(calls_of, nybble)
        contenders = {name: on_backend(name, ours) for name in backends}
        report(work, contenders | ({} if bnb is None else {"bnb": calls_of(bnb)}), in_graph)
    report(f"int8 product, {int8_size} cubed", int8_contenders(int8_size, device, backends), True)
    results.save(options.json)


if __name__ == "__main__":
    main()
