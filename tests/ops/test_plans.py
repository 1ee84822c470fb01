"""A call that reuses a plan must give what a newly planned one gives, whatever has changed."""

import functools
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import nybble
from nybble import ops
from nybble.backends.plan import Plan, Step, in_pytorch
from nybble.ops import op, plans

from support.numerics import assert_same_bits
from support.plans import run_plan


@pytest.fixture
def made(monkeypatch):
    """The plans that have been made."""
    plans.forget_plans()
    found, remember = [], op.remember_and_run
    monkeypatch.setattr(op, "remember_and_run", lambda *x: found.append(x[2]) or remember(*x))
    return found


def fresh(device, nested=True):
    layer = nybble.nn.LinearNF4(4096, 96, compress_statistics=nested).requires_grad_(False)
    return layer.to(device, torch.bfloat16)


def newly_planned(function, *args):
    with (
        mock.patch.object(plans, "_plans", {}),
        mock.patch.object(op, "remember_and_run", plans.remember_and_run),
    ):
        return function(*args)


def assert_right(layer, x):
    assert_same_bits(layer(x), newly_planned(layer, x))


@pytest.mark.parametrize("nested", [False, True])
def test_layers_of_one_shape_share_plans_and_keep_their_own_tensors(layer_device, made, nested):
    layers = [fresh(layer_device, nested) for _ in range(3)]
    made.clear()
    for layer in layers:
        for shape in [(1, 4096), (16, 1, 4096), (40, 4096), (600, 4096), (0, 4096)]:
            assert_right(layer, torch.randn(shape).to(layer_device, torch.bfloat16))
    assert len(made) == 4


def test_a_known_call_is_not_checked_again(layer_device, monkeypatch):
    layer, x = fresh(layer_device), torch.randn(2, 4096).to(layer_device, torch.bfloat16)
    expected = layer(x)
    monkeypatch.setattr(ops.linear, "_describe", None)
    assert_same_bits(layer(x), expected)


def test_every_change_is_noticed(layer_device):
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
        before = layer(x)
        change()
        assert_right(layer, x)
        assert not torch.equal(layer(x), before)

    wide = torch.randn(2 * 8192 + 1).to(x)
    odd_address, strided = wide[1 : 2 * 4096 + 1].view(2, -1), wide[1:].view(2, -1)[:, ::2]
    for odd in (odd_address, strided, torch._neg_view(x), x.half()):
        assert_right(layer, odd)
    with nybble.use_backend("reference"):
        assert_right(layer, x)
    assert_right(layer, x)
    state().absmax = state().absmax[:-1]
    with pytest.raises(ValueError, match="absmax has 6143 elements"):
        layer(x)


@pytest.mark.parametrize("has_bias", [False, True])
def test_training_plans_each_direction_once_for_a_length(layer_device, made, has_bias):
    layer = nybble.nn.LinearNF4(256, 256, has_bias).to(layer_device, torch.bfloat16)
    made.clear()

    def step(x, upstream):
        out = layer(x)
        return out, *torch.autograd.grad(out, [x, *[layer.bias] * has_bias], upstream)

    for length in (600, 5, 600, 5):
        x, upstream = torch.randn(2, 1, length, 256).to(layer_device, torch.bfloat16)
        x.requires_grad_()
        for pair in zip(step(x, upstream), newly_planned(step, x, upstream), strict=True):
            assert_same_bits(*pair)
    assert len(made) == 4


def test_an_int8_layer_notices_changes(layer_device, made):
    layer = nybble.nn.Linear8bitLt(1024, 96, has_fp16_weights=False, threshold=2.0)
    layer.requires_grad_(False).to(layer_device, torch.bfloat16)
    made.clear()
    for change in [
        lambda: None,
        lambda: setattr(layer.state, "threshold", 0.0),
        lambda: setattr(layer.weight, "SCB", layer.weight.SCB * 2),
        lambda: setattr(layer, "bias", None),
    ]:
        change()
        for x in torch.randn(2, 3, 1024).to(layer_device, torch.bfloat16):
            assert_right(layer, x)
    assert len(made) == 3


def test_a_view_of_freed_storage_is_refused(layer_device):
    layer, x = fresh(layer_device), torch.randn(3, 4096).to(layer_device, torch.bfloat16)[1:]
    layer(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="the storage of x has been freed"):
        layer(x)


def test_calls_that_alternate_keep_their_plans(layer_device, made):
    layer = fresh(layer_device)
    made.clear()
    for needs_gradient in (False, True) * 3:
        x = torch.randn(2, 4096).to(layer_device, torch.bfloat16)
        assert_right(layer, x.requires_grad_(needs_gradient))
    codes = torch.randint(-9, 9, (20, 32), dtype=torch.int8, device=layer_device)
    for _ in range(3):  # the same tensor twice
        assert torch.equal(ops.int8_matmul(codes, codes).float(), codes.float() @ codes.float().T)
    assert len(made) == 3


def test_the_cache_is_bounded(made, monkeypatch):
    monkeypatch.setattr(plans, "_MAX_PLANS", 4)
    for count in range(1, 20):
        ops.quantize_4bit(torch.ones(count), "nf4", 64)
    assert len(made) == 19
    assert len(plans._plans) <= 4


def test_compiled_autograd_sees_the_backward_product(layer_device):
    layer, x = fresh(layer_device), torch.randn(2, 4096).to(layer_device, torch.bfloat16)
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    expected = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)[0]
    out = layer(x)
    with torch._dynamo.compiled_autograd._enable(compiler):
        assert_same_bits(torch.autograd.grad(out.sum(), x)[0], expected)


def test_a_dispatch_mode_sees_every_call(layer_device):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    layer, x = fresh(layer_device), torch.randn(2, 4096).to(layer_device, torch.bfloat16)
    expected = layer(x)
    with Watch():
        results = layer(x), layer(x)
    assert seen.count(torch.ops.nybble.linear.default) == 2
    assert all(torch.equal(result, expected) for result in results)


def test_a_plan_says_what_it_chose_and_takes_a_prologue_and_an_epilogue(device):
    weight = nybble.nn.LinearNF4(128, 40).to(device).packed_weight()
    x = torch.randn(3, 128, device=device)
    expected = ops.linear(2 * x, weight, None, True).relu()
    plan = ops.linear.plan(x, weight, None, True)
    assert "matmul" in str(plan) or "product" in str(plan)
    plan.prologue.insert(0, Step("doubling", lambda tensors, _: tensors[0].mul_(2)))
    plan.epilogue.append(in_pytorch("relu", torch.relu_, *plan.outputs))
    assert str(plan).startswith("prologue: doubling")
    assert str(plan).endswith("; epilogue: relu")
    assert_same_bits(run_plan(plan, [x, *weight.tensors]), expected)


def test_scratch_parts_are_apart_and_are_cleared_if_a_run_is_cut_short():
    plan, seen = Plan("test", torch.device("cpu")), []
    parts = plan.scratch((3, 100), torch.int32), plan.scratch((5,), torch.float64)

    def fill_and_fail(first, second):
        seen.extend([first.fill_(1), second.fill_(2)])
        assert (first == 1).all()
        raise KeyboardInterrupt

    plan.main.append(in_pytorch("", fill_and_fail, *parts))
    with pytest.raises(KeyboardInterrupt):
        plan.runner()([], [])
    assert [(tuple(part.shape), part.any()) for part in seen] == [((3, 100), False), ((5,), False)]


def test_a_compiled_function_follows_the_format_of_its_weight(layer_device):
    torch.compiler.reset()
    x = torch.randn(3, 256, device=layer_device) * 3
    compiled = torch.compile(lambda layer: layer(x), backend="aot_eager", fullgraph=True)
    layers = [nybble.nn.LinearNF4(256, 32, blocksize=size) for size in (64, 128, 32)]
    layers += [nybble.nn.Linear8bitLt(256, 32, True, False, limit) for limit in (0.0, 6.0, 2.5)]
    for layer in layers:
        layer.to(layer_device)
        torch.testing.assert_close(compiled(layer), layer(x), rtol=0, atol=0)


def test_symbolic_sizes_are_traced():
    weight = nybble.functional.quantize_nf4(torch.randn(32, 64))

    def both(x):
        return nybble.matmul_4bit(x, *weight), ops.int8_quantize_rows(x, 0.0)[0]

    graph = make_fx(both, tracing_mode="symbolic", _allow_non_fake_inputs=True)(torch.randn(3, 64))
    x = torch.randn(5, 64)
    torch.testing.assert_close(graph(x), both(x), rtol=0, atol=0)
