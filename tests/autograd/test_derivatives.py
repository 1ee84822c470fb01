"""Every way to differentiate a quantized layer, against a dense layer with the decoded weight."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import nybble
from nybble import ops

from support.formats import DISTINCT
from support.numerics import assert_same_bits, relative_error

TRAINABLE = {
    "int8": lambda *sizes: nybble.nn.Linear8bitLt(*sizes),
    "switchback": lambda *sizes: nybble.nn.SwitchBackLinearGlobal(*sizes),
    "thrifty": lambda *sizes: nybble.nn.SwitchBackLinearVectorwise(*sizes, mem_efficient=True),
}


@pytest.fixture(params=DISTINCT)
def pair(request, layer_device):
    """A frozen layer, and the dense one that it stands for."""
    layer = nn.Linear(64, 40).to(layer_device)
    dense = copy.deepcopy(layer)
    nybble.quantize_model(layer, request.param, method="absmax")
    dense.weight.data = ops.dequantize(layer.packed_weight(), torch.float32)
    return layer, dense, torch.randn(3, 64).to(layer_device)


def test_forward_mode_keeps_the_tangent(pair):
    layer, dense, x = pair
    tangent = torch.randn_like(x)
    expected = tangent @ dense.weight.T
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-4)
    out, found = torch.func.jvp(layer, (x,), (tangent,))
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-4)
    assert_same_bits(out, layer(x))


def test_the_transforms_of_torch_func(pair):
    layer, dense, x = pair
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(layer)(x[0]), dense.weight, rtol=0, atol=1e-4)
    slope = torch.func.grad(lambda x: layer(x).sum())(x)
    torch.testing.assert_close(slope, dense.weight.sum(0).expand_as(x), rtol=0, atol=3e-4)
    assert_same_bits(torch.vmap(layer)(x), torch.stack([layer(row) for row in x]))

    def with_bias(bias):
        return torch.func.functional_call(layer, {"bias": bias}, x)

    ones = torch.ones_like(layer.bias)
    assert torch.equal(torch.func.jvp(with_bias, (ones,), (ones,))[1], ones.expand(3, -1))


def test_second_derivatives(pair):
    layer, dense, x = pair

    def curvature(module):
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    x.requires_grad_()
    torch.testing.assert_close(curvature(layer), curvature(dense), rtol=0, atol=2e-3)


def test_saved_tensor_hooks_and_version_checks_see_the_scales(pair):
    layer, _, x = pair
    tensors, seen = layer.packed_weight().tensors, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
        layer(x.requires_grad_())
    assert [item.data_ptr() for item in seen] == [item.data_ptr() for item in tensors]
    out = layer(x)
    tensors[1].add_(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def networks(make, device):
    ours = nn.Sequential(make(64, 48), nn.Tanh(), make(48, 8)).to(device)
    dense = nn.Sequential(nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 8)).to(device)
    dense.load_state_dict(ours.state_dict())
    return ours, dense


def penalty_gradients(model, x, weights):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), weights)


@pytest.mark.parametrize("kind", TRAINABLE)
def test_a_gradient_penalty_reaches_trainable_weights(layer_device, kind):
    x = torch.randn(32, 64, device=layer_device, requires_grad=True)
    gradients = [
        penalty_gradients(model, x, [model[0].weight, model[2].weight])
        for model in networks(TRAINABLE[kind], layer_device)
    ]
    for found, expected in zip(*gradients, strict=True):
        assert relative_error(found, expected) < 0.02


@pytest.mark.parametrize("kind", ["vectorwise", "fp8"])
def test_a_gradient_penalty_through_the_older_products(kind):
    code = nybble.functional.create_dynamic_map()
    ours = {
        "vectorwise": nybble.matmul_cublas,
        "fp8": lambda a, b: nybble.research.matmul_fp8_global(a, b, code, code),
    }[kind]
    x, weight = (torch.randn(32, 32).div(4).requires_grad_() for _ in range(2))
    found, expected = (
        penalty_gradients(lambda x, product=product: product(x, weight).tanh(), x, [weight])[0]
        for product in (ours, torch.matmul)
    )
    assert relative_error(found, expected) < 0.05


def test_the_tangent_of_a_trainable_weight(layer_device):
    layer, x = nybble.nn.Linear8bitLt(64, 40).to(layer_device), torch.randn(3, 64).to(layer_device)
    weight = layer.weight.detach()
    tangent = torch.randn_like(weight)

    def run(weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    torch.testing.assert_close(torch.func.jvp(run, (weight,), (tangent,))[1], x @ tangent.T)
    slope = torch.func.grad(lambda weight: run(weight).sum())(weight)
    torch.testing.assert_close(slope, x.sum(0).expand_as(weight))


@pytest.mark.parametrize("kind", TRAINABLE)
def test_a_hessian_of_the_weights_is_right_or_refused(kind):
    x = torch.randn(32, 64)

    def curvature(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), model[2].weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)[0]

    ours, dense = networks(TRAINABLE[kind], "cpu")
    if kind == "thrifty":
        with pytest.raises(RuntimeError, match="needs mem_efficient=False"):
            curvature(ours)
    else:
        assert relative_error(curvature(ours), curvature(dense)) < 0.03
