"""The linear layers of the CPU's one call for all blocks, against float64, and its threads."""

import threading

import pytest
import torch

from nybble import ops
from nybble.backends.cpu import blocks, builds
from nybble.backends.native.declarations import struct
from nybble.formats.weight import FORMATS

from support.grouped import random_weight

pytestmark = [
    pytest.mark.every_build,
    pytest.mark.not_on("reference", "gpu", "sycl-cpu", "sycl-intel", "sycl-nvidia"),
]
ROWS = 131  # fills no tile
WEIGHTS = {
    "nf4, nested": FORMATS["nf4"](64, 256).quantize,
    "fp4, blocks across rows": FORMATS["fp4"](256, 0).quantize,
    "int8": FORMATS["int8"]().quantize,
    "trellis3, in blocks": FORMATS["trellis3"]().quantize,
    "float32": torch.Tensor.float,
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
}


def has_8_bits(tokens):
    return tokens > 128 and builds.active_isa() in ("avx512", "avx512bf16", "amx")


def multiply(x, weight, bias=None, down=None, up=None):
    description, (rows, columns) = blocks.Description(), weight.shape
    fields = {"weight": description.matrix(weight, rows, columns), "scaling": 0.5}
    fields["bias"] = description.floats(bias, rows)
    if down is not None:
        fields["down"] = description.matrix(down, *down.shape)
        fields["up"] = description.matrix(up, *up.shape)
    return blocks.Team().run_linear(struct("NybbleLinear", **fields), rows, x)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_layer_with_a_bias_and_an_adapter(fast_device, kind):
    is_four_bit = "4," in kind
    columns = 576 if "," in kind else 203
    weight = WEIGHTS[kind](torch.randn(ROWS, columns) * torch.rand(ROWS, 1).add(0.5))
    values = weight if torch.is_tensor(weight) else ops.dequantize(weight, torch.float32)
    bias, down, up = torch.randn(ROWS).half(), torch.randn(5, columns), torch.randn(ROWS, 5)
    whole = values.double() + up.double() @ down.double() / 2
    for tokens in (1, 2, 3, 4, 5, 9, 16, 19, 20, 271):
        x = torch.randn(tokens, columns) * torch.logspace(-3, 3, tokens)[:, None]
        error = multiply(x, weight, bias, down, up) - (x.double() @ whole.T + bias)
        # 13 bits of fixed point cost 2e-4 of a typical result, and 8 bits 8e-3.
        limit = (0.045 if has_8_bits(tokens) else 1.2e-3) if is_four_bit else 1e-5
        if "trellis" in kind and builds.active_isa() == "avx2":
            limit = 1e-4  # 16 bits cost 2e-5
        typical = x.norm(dim=1, keepdim=True) * values.float().square().mean(1).sqrt()
        assert (error.abs() <= limit * typical + 1e-6).all()


@pytest.mark.parametrize("name", ["nf4", "fp4"])
def test_in_8_bits_only_the_inputs_and_the_table_are_rounded(fast_device, name):
    weight = FORMATS[name](64, 0).quantize(torch.randn(ROWS, 448))
    levels = ops.dequantize(weight, torch.float32).view(-1, 64) / (
        scales := weight.tensors[1][:, None]
    )
    levels = (levels * 127).round() / 127 if has_8_bits(150) else levels
    x = torch.randint(-127, 128, (150, 448)).float()
    x[:, 5::64] = 127
    expected = x.double() @ (levels * scales).view(ROWS, -1).double().T
    limit = (1e-5 if has_8_bits(150) else 1.2e-3) * expected.std().item()
    torch.testing.assert_close(multiply(x, weight).double(), expected, rtol=0, atol=limit)


@pytest.mark.parametrize("tokens", [3, 40, 140])
def test_extreme_inputs_stay_in_their_own_rows(fast_device, tokens):
    weight = WEIGHTS["nf4, nested"](torch.ones(ROWS, 128))
    x = torch.ones(tokens, 128)  # with these weights, the largest sums that there are
    x[0, 70], x[1] = torch.nan, 0
    result = multiply(x, weight)
    assert result[0].isnan().all()
    torch.testing.assert_close(result[1:], x[1:].sum(1, keepdim=True).expand(-1, ROWS))


def test_results_do_not_depend_on_the_threads(fast_device):
    weight = WEIGHTS["nf4, nested"](torch.randn(1000, 192))
    for x in torch.randn(201, 192).split(200):
        results = []
        for threads in (1, 2, 7):
            with blocks.openmp_threads(threads):
                results.append(multiply(x, weight))
        assert all(torch.equal(results[0], result) for result in results)


def test_only_the_calling_thread_is_limited():
    seen = []
    with blocks.openmp_threads(1):
        other = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        other.start()
        other.join()
        seen.append(torch.get_num_threads())
    assert [*seen, torch.get_num_threads()] == [2, 1, 2]


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (lambda: torch.ones(64, 8).T, "not contiguous"),
        (lambda: torch.ones(8, 64).double(), "not plain floats"),
        (lambda: torch.ones(8, 65), "not of shape"),
        (lambda: FORMATS["nf4"](32, 0).quantize(torch.ones(8, 64)), "multiples of 64"),
        (lambda: random_weight("int4-groups-of-16", 8, 64)[0], "multiples of 32"),
    ],
)
def test_what_the_kernels_would_misread_is_refused(weight, cause):
    with pytest.raises(blocks.NoKernel, match=cause):
        blocks.Description().matrix(weight(), 8, 64)
