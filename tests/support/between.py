"""Exact values for the ops between a transformer's products."""

import torch

EPS = 1e-5


def randn(device, dtype, *shape):
    return torch.randn(shape).to(device, dtype)


def exact(tensor):
    return None if tensor is None else tensor.cpu().double()


def assert_rounded(found, expected, roundings=1):
    """Each element may be off by so many roundings, of itself or of a typical element."""
    step = max(torch.finfo(found.dtype).eps, 2e-6) * roundings
    typical = expected.square().mean().sqrt().item()
    torch.testing.assert_close(exact(found), expected, rtol=step, atol=step * typical / 2)


def normed(x, weight, offset):
    if weight is None:
        return x
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * (exact(weight) + offset)
