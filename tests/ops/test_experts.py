"""The grouped product, on every backend and in every format."""

import pytest
import torch

from nybble import ops
from nybble.autograd.experts import grouped_linear
from nybble.formats.weight import FORMATS, PackedWeight
from nybble.formats.weights import NF4

from support.between import assert_rounded
from support.formats import DISTINCT
from support.numerics import FLOATS, assert_same_bits, on_reference, relative_error
from support.products import assert_product, needs_nvidia


def stack_of(format, shape, device):
    """Return the packed stack, and its values. Each row has a scale of its own."""
    rows = shape[0] * shape[1]
    matrix = torch.randn(rows, shape[2]) * (torch.rand(rows, 1) + 0.3)
    weight = format.reshape(on_reference(format.quantize, matrix), shape)
    weight = weight._replace(format=weight.format.exact())
    values = on_reference(ops.dequantize, weight, torch.float32)
    return weight.map(lambda tensor: tensor.to(device)), values


def routed(tokens, chosen, experts, device):
    """The last expert gets no token."""
    return torch.rand(tokens, experts - 1).topk(chosen).indices.to(device)


def assert_grouped(out, x, values, bias, choices, transpose):
    x = x.expand(*choices.shape, -1)
    assert out.shape[:2] == choices.shape
    for expert, matrix in enumerate(values):
        own, own_bias = choices == expert, None if bias is None else bias[expert]
        assert_product(out[own], x[own], matrix if transpose else matrix.T, own_bias)


def check(format, shape, tokens, dtype, transpose, device, inputs=1):
    weight, values = stack_of(format, shape, device)
    outputs, features = shape[1:] if transpose else shape[:0:-1]
    x, choices = (
        torch.randn(tokens, inputs, features).to(device, dtype),
        routed(tokens, 2, 5, device),
    )
    bias = torch.randn(5, outputs).to(device, dtype) if inputs == 1 else None
    out = ops.grouped_linear(x, weight, bias, choices, transpose)
    assert out.dtype == dtype
    assert_grouped(out, x, values, bias, choices, transpose)


@pytest.mark.every_build
@pytest.mark.sampled
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(("tokens", "inputs"), [(1, 1), (2, 2), (45, 1)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nf4(device, dtype, tokens, inputs, transpose):
    check(NF4(64, 256), (5, 72, 192), tokens, dtype, transpose, device, inputs)


@pytest.mark.sampled("reference", "cpu-portable", "cpu-avx2")
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("name", DISTINCT)
def test_every_format(device, name, tokens, transpose):
    format = FORMATS[name].from_options(64, False, 0.0)
    check(format, (5, 32, 256), tokens, torch.float32, transpose, device, 2)


@pytest.mark.sampled
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(
    ("format", "shape"),
    [
        (NF4(64, 256), (5, 7, 9)),  # blocks span experts
        (NF4(128, 32), (5, 40, 96)),  # blocks span rows
        (NF4(32, 32), (5, 16, 64)),  # each expert has one group of nested scales
    ],
)
def test_blocks_and_groups_in_any_place(device, format, shape, transpose):
    check(format, shape, 6, torch.float32, transpose, device)


@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_token_among_many_experts(fast_device, dtype, inputs):
    weight, values = stack_of(NF4(64, 256), (13, 200, 768), fast_device)
    x, bias = (torch.randn(size).to(fast_device, dtype) for size in ((3, inputs, 768), (13, 200)))
    choices = torch.tensor([[12, 0], [5, 13], [-1, 5]], device=fast_device)
    out = ops.grouped_linear(x, weight, bias, choices, True)
    assert_grouped(out, x, values, bias, choices, True)
    assert not out[(choices < 0) | (choices > 12)].any()


@pytest.mark.parametrize("among_chosen", [False, True])
def test_routing(device, among_chosen):
    logits = torch.randn(5, 40).bfloat16()
    logits[1], logits[2, 3:] = -2, -200
    x, router, bias = torch.zeros(5, 2100), torch.randn(40, 2100), torch.arange(40) % 2 / 4
    x[:, 100::400], router[:, 100::400], x[3, 7] = 2 * torch.eye(5), logits.T / 2, torch.nan
    operands, logits = (
        (item.to(device, logits.dtype) for item in (x, router, bias)),
        (logits + bias).bfloat16(),
    )
    choices, shares = (x.cpu() for x in ops.route(*operands, 6, among_chosen))
    assert all(len(set(row)) == 6 and set(row) <= set(range(40)) for row in choices.tolist())
    assert shares.isnan().all(1).tolist() == [False, False, False, True, False]
    for row in (0, 1, 2, 4):
        best = sorted(range(40), key=lambda expert: -logits[row, expert])[:6]
        weights = logits[row].double().exp()
        assert choices[row].tolist() == best
        assert_rounded(
            shares[row], weights[best] / (weights[best] if among_chosen else weights).sum()
        )


def test_the_results_are_added_in_their_shares(device):
    results, shares = torch.randn(3, 5, 300).bfloat16(), torch.rand(3, 5)
    found = ops.add_experts(results.to(device), shares.to(device))
    assert_rounded(found, (results.double() * shares[..., None]).sum(1))


@pytest.mark.parametrize("tokens", [2, 300])
def test_threads_share_the_experts(fast_device, tokens):
    check(NF4(64, 256), (5, 256, 512), tokens, torch.bfloat16, True, fast_device)


@pytest.mark.parametrize("name", ["nf4", "int4"])
@pytest.mark.parametrize("repeats", [1, 5])
def test_only_chosen_experts_are_read_and_no_choice_leaves_the_stack(device, name, repeats):
    weight, values = stack_of(FORMATS[name].from_options(64, False, 0.0), (5, 16, 64), device)
    weight.tensors[1].view(5, -1)[::2] = torch.nan
    choices = torch.tensor([[1, -1], [2**40 + 1, 3]] * repeats, device=device)
    x, bias = torch.randn(2 * repeats, 1, 64, device=device), torch.randn(5, 16, device=device)
    out = ops.grouped_linear(x, weight, bias, choices, True)
    assert_grouped(out, x, values, bias, choices, True)
    assert not out[(choices < 0) | (choices >= 5)].any()
    assert ops.grouped_linear(x[:0], weight, bias, choices[:0], True).shape == (0, 2, 16)


@pytest.mark.parametrize(("inputs", "transpose"), [(1, True), (2, False)])
def test_gradients_eager_and_compiled(layer_device, inputs, transpose):
    weight, values = stack_of(NF4(64, 256), (5, 64, 64), layer_device)
    x = torch.randn(7, inputs, 64, device=layer_device, requires_grad=True)
    bias = torch.randn(5, 64, device=layer_device, requires_grad=True)
    choices, upstream = routed(7, 2, 5, layer_device), torch.randn(7, 2, 64, device=layer_device)
    matrices = (values.mT if transpose else values).to(layer_device)[choices].double()
    expected = (x[:, :, None].double() @ matrices)[:, :, 0] + bias[choices]
    wanted = expected, *torch.autograd.grad(expected, (x, bias), upstream)
    for run in grouped_linear, torch.compile(grouped_linear, fullgraph=True, backend="aot_eager"):
        out = run(x, weight, bias, choices, transpose)
        found = out, *torch.autograd.grad(out, (x, bias), upstream)
        assert max(map(relative_error, found, wanted)) < 2e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(3, 64)}, "does not fit choices"),
        ({"x": torch.ones(3, 3, 64)}, "does not fit choices"),
        ({"x": torch.ones(3, 1, 32)}, "takes 64 features"),
        ({"bias": torch.ones(16)}, r"bias must have shape \(5, 16\)"),
        ({"choices": torch.ones(3, 2)}, "choices must be torch.int64"),
        ({"weight": NF4().quantize(torch.ones(16, 64))}, "a stack of matrices"),
    ],
)
def test_bad_arguments(change, message):
    good = {"x": torch.ones(3, 1, 64), "weight": NF4().quantize(torch.ones(5, 16, 64))}
    good |= {"bias": None, "choices": routed(3, 2, 5, "cpu")}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.grouped_linear(*(good | change).values(), True)


@pytest.mark.gpu
@needs_nvidia  # SYCL loops over the experts
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("name", DISTINCT)
def test_a_graph_follows_new_choices(name, tokens):
    weight, values = stack_of(FORMATS[name].from_options(64, True, 0.0), (9, 128, 256), "cuda")
    x, choices = torch.randn(tokens, 1, 256).cuda().bfloat16(), routed(tokens, 2, 9, "cuda")
    ops.grouped_linear(x, weight, None, choices, True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.grouped_linear(x, weight, None, choices, True)
    choices.copy_(8 - routed(tokens, 2, 9, "cuda"))
    graph.replay()
    assert_grouped(out, x, values, None, choices, True)
    assert_same_bits(out, ops.grouped_linear(x, weight, None, choices, True))


@pytest.mark.huge
@pytest.mark.not_on("reference")
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("tokens", [1, 300])
def test_an_expert_beyond_2_to_the_32_values(fast_device, tokens, transpose):
    last, values = stack_of(NF4(), (1, 1024, 1024), fast_device)
    tensors = [tensor.new_empty(4097, tensor.numel()) for tensor in last.tensors]
    for whole, part in zip(tensors, last.tensors, strict=True):
        whole[-1] = part.view(-1)
    weight = PackedWeight(last.format, (4097, 1024, 1024), last.dtype, tuple(tensors))
    x = torch.randn(tokens, 1, 1024).to(fast_device, torch.bfloat16)
    choices = torch.full((tokens, 1), 4096, device=fast_device)
    out = ops.grouped_linear(x, weight, None, choices, transpose)
    assert_product(out, x, values[0] if transpose else values[0].T)
