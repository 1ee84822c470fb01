"""Time the SYCL backend beside PyTorch, bitsandbytes and nybble's own other backend.

Times are microseconds a call. A ratio is the other's time over SYCL's: above 1, SYCL is faster.
PyTorch's work is the unquantized product, `torch._int_mm`, fused AdamW, or a copy of as many bytes.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from four_bit import quantized_layers
from optimizer import step_of
from torch import Tensor

import nybble
from nybble.formats.weights import NF4, Int4
from nybble.ops.selection import BACKEND_NAMES

import harness

# The weight, its dtype, the optimizer's tensors of 16M values, the int8 product's size.
GPU_WORK = (14336, 4096), torch.bfloat16, 16, 4096
CPU_WORK = (4096, 4096), torch.float32, 1, 1024
GPU_BATCHES = 1, 2, 4, 16, 32, 64, 128, 129  # the last is dequantized
GPU_GRADIENTS = ("NF4", NF4(), 16), ("NF4", NF4(), 64), ("int4", Int4(), 16)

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


def linear_calls(weight: Tensor, format: Any, batch: int, transpose: bool, library: Any) -> Calls:
    if library is not nybble:  # bitsandbytes has no int4, and no call for the gradient alone
        return []
    x = weight.new_empty(batch, weight.shape[transpose]).normal_()
    packed = format.quantize(weight)
    copies = [packed.map(torch.clone) for _ in range(harness.copies_for(weight.numel() // 2))]
    return [functools.partial(nybble.ops.linear, x, copy, None, transpose) for copy in copies]


def dense_calls(weight: Tensor, batch: int) -> Calls:
    x = torch.randn_like(weight[:batch]).contiguous()
    return harness.calls(harness.dense_layers(weight), x)


def dense_gradient_calls(weight: Tensor, batch: int) -> Calls:
    upstream = torch.randn_like(weight.T[:batch]).contiguous()
    copies = [weight.clone() for _ in range(harness.copies_for(weight.nbytes))]
    return [functools.partial(torch.matmul, upstream, copy) for copy in copies]


def copy_calls(weight: Tensor, bytes_a_code: float) -> Calls:
    size = int(weight.nbytes + weight.numel() * bytes_a_code) // 2
    return [weight.new_ones(size, dtype=torch.uint8).clone for _ in range(4)]


def step_calls(weight: Tensor, tensors: int, optimizer: Any) -> Calls:
    return [step_of(optimizer, [weight.new_empty(1 << 24).normal_() for _ in range(tensors)])]


class Work(NamedTuple):
    name: str
    calls_of: Callable[[Any], Calls]  # a library
    pytorchs: Callable[[], Calls]
    eager: Collection[str] = ()  # the contenders that no graph can hold


def works(weight: Tensor, tensors: int) -> Iterator[Work]:
    partial = functools.partial
    for batch in (1, 4) if weight.is_cpu else GPU_BATCHES:
        dense = partial(dense_calls, weight, batch)
        yield Work(f"NF4 layer, batch {batch}", partial(layer_calls, weight, batch), dense)
    if weight.is_cpu:
        dense = partial(dense_calls, weight, 1)
        yield Work("NF4 matmul_4bit, batch 1", partial(product_calls, weight), dense)
    # On NVIDIA's GPUs, int4 takes the same kernels as on Intel's, and NF4 does not.
    for batch in () if weight.is_cpu else (1, 16, 64):
        ours = partial(linear_calls, weight, Int4(), batch, True)
        yield Work(f"int4 product, batch {batch}", ours, partial(dense_calls, weight, batch))
    for name, format, batch in () if weight.is_cpu else GPU_GRADIENTS:
        ours = partial(linear_calls, weight, format, batch, False)
        dense = partial(dense_gradient_calls, weight, batch)
        yield Work(f"{name} input gradient, batch {batch}", ours, dense)
    for name, kind, bytes_a_code in (("NF4", "nf4", 0.5 + 4 / 64), ("8-bit", "blockwise", 1)):
        copy = partial(copy_calls, weight, bytes_a_code)
        yield Work(f"quantize {name}", partial(quantize_calls, weight, kind), copy, ["bnb"])
        yield Work(f"dequantize {name}", partial(dequantize_calls, weight, kind), copy)
    steps, fused = partial(step_calls, weight, tensors), partial(torch.optim.AdamW, fused=True)
    ours, everyone = (lambda x: steps(x.optim.AdamW8bit)), [*BACKEND_NAMES, "PyTorch", "bnb"]
    yield Work("AdamW8bit step", ours, partial(steps, fused), everyone)


def int8_contenders(size: int, device: torch.device, backends: list[str]) -> dict[str, Calls]:
    a, b = torch.randint(-128, 128, (2, size, size), dtype=torch.int8, device=device)
    product = [functools.partial(nybble.functional.int8_linear_matmul, a, b)]
    contenders = {name: on_backend(name, lambda: product) for name in backends}
    return contenders | {"PyTorch": [functools.partial(torch._int_mm, a, b.T)]}


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--others", nargs="*", help="backends to compare with (default: cpu or triton)"
    )
    parser.add_argument("--only", default="", help="take the rows whose names contain this")
    options = parser.parse_args()
    device, bnb, results = torch.device(options.device), harness.peer(), harness.Results()
    with nybble.use_backend("sycl"):
        harness.describe_machine(device)
    on_cpu = device.type == "cpu"
    others = ["cpu" if on_cpu else "triton"] if options.others is None else options.others
    backends = ["sycl", *others]
    shape, dtype, tensors, int8_size = CPU_WORK if on_cpu else GPU_WORK

    def report(work: str, contenders: dict[str, Calls], eager: Collection[str] = ()) -> None:
        times = harness.measure(contenders, device, eager)
        ratios = {f"x {name}": times[name] / times["sycl"] for name in times if name != "sycl"}
        results.add({"work": work}, times, ratios)

    for work in works(torch.randn(shape, device=device).to(dtype), tensors):
        if options.only in work.name:
            ours = functools.partial(work.calls_of, nybble)
            contenders = {name: on_backend(name, ours) for name in backends}
            contenders |= {"PyTorch": work.pytorchs(), "bnb": bnb and work.calls_of(bnb)}
            report(work.name, {name: x for name, x in contenders.items() if x}, work.eager)
    if options.only in (name := f"int8 product, {int8_size} cubed"):
        report(name, int8_contenders(int8_size, device, backends))
    results.save(options.json)


if __name__ == "__main__":
    main()
