"""A repeated call must give what a checked one gives, whatever has changed in between."""

import copy
import functools
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nybble
from nybble.autograd.four_bit import linear_4bit
from nybble.autograd.int8 import linear_int8
from nybble.backends import ANY_BATCH
from nybble.backends.gpu.four_bit import tiles as four_bit_tiles
from nybble.backends.gpu.runtime.launch import Target
from nybble.ops.selection import kernel_for

from support.numerics import assert_same_bits


@pytest.fixture
def repeats(layer_device, monkeypatch):
    """Counts the repeated calls. The CPU kernels get a `bind` that works as Triton's does."""
    count = []

    def bind_on_cpu(kernel, x, *rest):
        def repeat(x, _):
            out = x.new_empty(*x.shape[:-1], rest[-1].shape[-1])
            kernel(x, *rest[:-1], out)
            return out

        return repeat

    def counting(bind, *args):
        repeat = bind(*args)
        return repeat and (lambda *inputs: count.append(1) or repeat(*inputs))

    for name in ("matmul_4bit", "int8_linear"):
        kernel = kernel_for(name, layer_device.type)
        if layer_device.type != "cpu" and not hasattr(kernel, "bind"):
            pytest.skip("only Triton's kernels repeat their calls")
        bind = getattr(kernel, "bind", functools.partial(bind_on_cpu, kernel))
        monkeypatch.setattr(kernel, "bind", functools.partial(counting, bind), raising=False)
    return count


def fresh(device, nested=True):
    layer = nybble.nn.LinearNF4(4096, 96, compress_statistics=nested).requires_grad_(False)
    return layer.to(device, torch.bfloat16)


def both_ways(layer, x):
    operands = layer.weight, layer.weight.quant_state, layer.bias
    found = layer(x) if x.is_cuda else linear_4bit(x, *operands, layer._shortcuts)
    return found, linear_4bit(x, *operands)


def assert_right(layer, x):
    assert_same_bits(*both_ways(layer, x))


@pytest.mark.parametrize("nested", [False, True])
def test_later_calls_are_repeated_on_their_own_input(layer_device, repeats, nested):
    layer = fresh(layer_device, nested)
    for _ in range(3):
        for shape in [(1, 4096), (16, 1, 4096), (40, 4096), (0, 4096)]:
            assert_right(layer, torch.randn(shape).to(layer_device, torch.bfloat16))
    assert len(repeats) == 6


def test_every_change_is_noticed(layer_device, repeats):
    layer, x = fresh(layer_device), torch.randn(2, 4096).to(layer_device, torch.bfloat16)
    state = functools.partial(getattr, layer.weight, "quant_state")
    for change in [
        lambda: layer.load_state_dict(fresh(layer_device).state_dict()),
        lambda: setattr(layer.weight, "data", layer.weight.data.flip(0)),
        lambda: setattr(state(), "offset", state().offset * 2),
        lambda: setattr(state(), "quant_type", "fp4"),
        lambda: setattr(layer.bias, "data", layer.bias.data.view(torch.float16)),
        lambda: setattr(layer.bias, "data", layer.bias.data[:1].expand(96)),
        lambda: setattr(layer, "bias", None),
        lambda: setattr(state(), "offset", 0.25),
        lambda: layer.load_state_dict(fresh(layer_device, False).state_dict(), strict=False),
    ]:
        assert_right(layer, x)
        assert_right(layer, x)
        change()
        assert_right(layer, x)
    assert len(repeats) >= 7

    wide = torch.randn(2 * 8192 + 1).to(x)
    for odd in (wide[1 : 2 * 4096 + 1].view(2, -1), wide[1:].view(2, -1)[:, ::2], x.half()):
        assert_right(layer, odd)
    with nybble.use_backend("reference"):
        assert_right(layer, x)
    assert_right(layer, x)
    state().absmax = state().absmax[:-1]
    with pytest.raises(ValueError, match="absmax has 6143 elements"):
        assert_right(layer, x)


@pytest.mark.parametrize("has_bias", [False, True])
def test_training_repeats_both_directions_at_any_length(layer_device, repeats, has_bias):
    layer = nybble.nn.LinearNF4(256, 256, has_bias).to(layer_device, torch.bfloat16)
    for length in (ANY_BATCH + 1, 600, 700, 5, 5):
        x, upstream = torch.randn(2, 1, length, 256).to(layer_device, torch.bfloat16)
        inputs = [x.requires_grad_(), *[layer.bias] * has_bias]
        results = both_ways(layer, x)
        assert_same_bits(*results)
        gradients = (torch.autograd.grad(result, inputs, upstream) for result in results)
        for pair in zip(*gradients, strict=True):
            assert_same_bits(*pair)
    assert len(repeats) == 6


def test_an_int8_layer_repeats_its_calls_and_notices_changes(layer_device, repeats):
    layer = nybble.nn.Linear8bitLt(1024, 96, has_fp16_weights=False, threshold=2.0)
    layer.requires_grad_(False).to(layer_device, torch.bfloat16)
    for change in [
        lambda: None,
        lambda: setattr(layer.state, "threshold", 0.0),
        lambda: setattr(layer.weight, "SCB", layer.weight.SCB * 2),
        lambda: setattr(layer, "bias", None),
    ]:
        change()
        operands = layer.weight, layer.weight, layer.weight.SCB, layer.bias, layer.state.threshold
        for x in torch.randn(2, 3, 1024).to(layer_device, torch.bfloat16):
            found = layer(x) if x.is_cuda else linear_int8(x, *operands, layer._shortcuts)
            assert_same_bits(found, linear_int8(x, *operands))
    assert len(repeats) == 4


def test_a_view_of_freed_storage_is_refused(layer_device, repeats):
    layer, x = fresh(layer_device), torch.randn(3, 4096).to(layer_device, torch.bfloat16)[1:]
    assert_right(layer, x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="the storage of x has been freed"):
        both_ways(layer, x)


def test_calls_with_and_without_gradients_may_alternate(layer_device, repeats):
    layer = fresh(layer_device)
    for needs_gradient in (False, True) * 3:
        x = torch.randn(2, 4096).to(layer_device, torch.bfloat16)
        assert_right(layer, x.requires_grad_(needs_gradient))
    assert len(repeats) == 4


def test_compiled_autograd_sees_the_backward_product(layer_device, repeats):
    layer, x = fresh(layer_device), torch.randn(2, 4096).to(layer_device, torch.bfloat16)
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for _ in range(2):
        found, expected = both_ways(layer, x.requires_grad_())
        with torch._dynamo.compiled_autograd._enable(compiler):
            slope = torch.autograd.grad(found.sum(), x)[0]
        assert_same_bits(slope, torch.autograd.grad(expected.sum(), x)[0])


def test_second_derivatives(layer_device):
    layer, x = fresh(layer_device), torch.randn(2, 4096).to(layer_device).requires_grad_()
    slopes = [
        torch.autograd.grad(y.square().sum(), x, create_graph=True) for y in both_ways(layer, x)
    ]
    assert_same_bits(*(torch.autograd.grad(slope.sum(), x)[0] for (slope,) in slopes))


def test_a_dispatch_mode_sees_a_repeated_call(layer_device, repeats):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    layer, x = fresh(layer_device), torch.randn(2, 4096).to(layer_device, torch.bfloat16)
    assert_right(layer, x)
    with Watch():
        both_ways(layer, x)
    assert seen.count(torch.ops.nybble.matmul_4bit.default) == 2
    assert not repeats


def test_the_fused_kernels_end_where_any_batch_begins():
    assert max(four_bit_tiles.tiles_for(Target(True, True, 132), torch.float16)) <= ANY_BATCH


def test_copies_start_afresh_and_gradients_still_flow(layer_device, repeats):
    layer, x = fresh(layer_device), torch.randn(2, 4096).to(layer_device, torch.bfloat16)
    assert_right(layer, x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_right(twin, x)
    assert not repeats
    assert layer(x.requires_grad_()).requires_grad
