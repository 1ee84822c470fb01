"""The ops for training, against autograd in float64."""

import pytest
import torch
from torch.nn import functional

from nybble import ops

from support.between import EPS, assert_rounded, exact, normed, randn
from support.numerics import FLOATS

# On the CPU these ops are the reference's.
pytestmark = pytest.mark.not_on("cpu-portable", "cpu-avx2", "cpu-avx512bw", "cpu-neon")


def leaf(tensor):
    return exact(tensor).requires_grad_()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("size", "offset"), [(4096, 0.0), (1152, 1.0), (24, 1.0)])
def test_rms_norm(device, dtype, size, offset):
    own = torch.float32 if offset else dtype
    x, weight = randn(device, own, 2, 3, size) / 10, randn(device, own, size)
    grad = randn(device, dtype, 2, 3, size)
    (expected := normed(x64 := leaf(x), weight, offset)).backward(exact(grad))
    grad_x, again = ops.rms_norm_backward(x, weight, EPS, offset, grad)
    for found in (ops.rms_norm(x, weight, EPS, offset, dtype), again):
        assert (found.dtype, grad_x.dtype) == (dtype, own)
        assert_rounded(found, expected)
    assert_rounded(grad_x, x64.grad)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_gated_backward(device, dtype, activation):
    gate, up, grad = (randn(device, dtype, 3, 700) * size for size in (3, 1, 1))
    x, factors = leaf(gate), leaf(up)
    value = functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")
    (expected := value * factors).backward(exact(grad))
    found = ops.gated_backward(torch.cat([gate, up], 1), activation, grad)
    for pair in zip(found, (torch.cat([x.grad, factors.grad], 1), expected), strict=True):
        assert_rounded(*pair, 8 if dtype == torch.float32 else 1)  # 1 + tanh cancels


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "size", "pairs"), [(1, 128, 64), (2, 96, 12)])
def test_rotate(device, dtype, rows, size, pairs):
    heads = [randn(device, dtype, 2, 3, count, size) for count in (6, 2, 2)]
    angles = randn(device, torch.float32, rows, 3, pairs).repeat(1, 1, 2)
    turns = torch.polar(torch.ones((), dtype=torch.float64), exact(angles)[:, :, None, :pairs])
    angles = angles.cos(), angles.sin()
    forward = ops.rotate(torch.cat(heads, 2), 2, *angles)
    backward = ops.rotate_backward(*heads, *angles).split([6, 2, 2], 2)
    for (*results, values), factors in (forward, turns), (backward, turns.conj()):
        assert torch.equal(values, heads[2])
        for x, found in zip(heads, results, strict=False):
            *halves, rest = exact(x).split([pairs, pairs, size - 2 * pairs], -1)
            turned = torch.complex(*halves) * factors
            assert_rounded(found, torch.cat([turned.real, turned.imag, rest], -1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("classes", "scale", "cap"), [(20011, 1, 0), (70, 0.1, 8), (9, 0.5, 0)])
def test_cross_entropy(device, dtype, classes, scale, cap):
    scores = randn(device, dtype, 4, classes) * 4
    targets, gain = torch.tensor([0, -100, classes - 1, 5]), torch.tensor([64.0], device=device)
    logits = (x := leaf(scores)) * scale
    logits = logits.tanh() * cap if cap else logits
    (expected := functional.cross_entropy(logits, targets, reduction="none")).sum().backward()
    assert_rounded(ops.cross_entropy(scores, targets.to(device), -100, scale, cap, gain), expected)
    assert_rounded(scores, x.grad * 64, 3 if dtype == torch.float32 else 1)
    assert not scores[1].any()


def test_a_bad_row_of_the_cross_entropy_shows_and_harms_no_other(device):
    scores = randn(device, torch.float32, 6, 9000)
    scores[2:4, 1], scores[4, :8999] = torch.nan, -torch.inf
    targets = torch.tensor([9000, -1, 0, 7, 8999, 3], device=device)
    losses = ops.cross_entropy(scores, targets, 7, 1.0, 0.0, scores.new_ones(1))
    assert losses.isnan().tolist() == scores.isnan().any(1).tolist() == [True] * 3 + [False] * 3
    assert losses[3:5].tolist() == [0, 0]


def test_operands_that_do_not_fit_are_refused():
    x, heads = torch.ones(3, 8), torch.ones(1, 3, 2, 8)
    with pytest.raises(ValueError, match=r"weight must have shape \(8,\)"):
        ops.rms_norm(x, x[0, :7], EPS, 0.0, x.dtype)
    with pytest.raises(ValueError, match="grad must have shape"):
        ops.rms_norm_backward(x, x[0], EPS, 0.0, x[:2])
    with pytest.raises(ValueError, match="grad must have shape"):
        ops.gated_backward(x, "silu", x)
    with pytest.raises(ValueError, match="do not fit the heads"):
        ops.rotate(heads, 1, x[None, :2], x[None, :2])
    with pytest.raises(ValueError, match=r"targets must have shape \(3,\)"):
        ops.cross_entropy(x, torch.tensor([1, 2]), -100, 1.0, 0.0, torch.ones(1))
