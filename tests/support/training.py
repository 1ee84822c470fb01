"""Repeatable parameters and gradients, and reading 8-bit state without the backends."""

import functools

import torch

SHAPES = [(70, 65), (300,), ()]


def make_params(device="cpu", dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(1)
    return [
        torch.nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype))
        for shape in shapes
    ]


def _gradients(shapes, step):
    """A steady part gives the averages something to find; every tenth gradient is a spike."""
    steady, noise = (torch.Generator().manual_seed(seed) for seed in (2, 100 + step))
    return [
        sum(torch.randn(shape, generator=source) for source in (steady, noise))
        * (3 if step % 10 == 2 else 0.3)
        for shape in shapes
    ]


@functools.cache
def _usual_gradients(step):
    return _gradients(SHAPES, step)


def set_gradients(params, step):
    shapes = [param.shape for param in params]
    grads = _usual_gradients(step) if shapes == SHAPES else _gradients(shapes, step)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.to(param, copy=True)


def assert_took_adamws_first_step(params, start, lr):
    """Each weight decays a little, and moves by `lr` against its gradient."""
    grad = flat(param.grad for param in params)
    expected = start * (1 - lr * 0.01) - lr * grad / (grad.abs() + 1e-8)
    rounding = torch.finfo(params[0].dtype).eps
    torch.testing.assert_close(flat(params), expected, rtol=rounding, atol=1e-5 * lr)


def parameters_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, first=0):
    """Return all parameters afterwards, as one float64 vector."""
    params = parameters_of(optimizer)
    for step in range(first, first + steps):
        set_gradients(params, step)
        optimizer.step()
    return flat(params)


def flat(tensors):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def scales_by_value(state, number):
    """In the shape of the codes."""
    codes, key = state[f"state{number}"], f"absmax{number}"
    scales = state[key if key in state else f"max{number}"].cpu().double()
    count = codes.numel() // scales[..., 0].numel()
    run = 256 if key in state else count
    return scales.repeat_interleave(run, dim=-1)[..., :count].reshape(codes.shape)


def decoded(state, number):
    values = state[f"state{number}"].cpu()
    if values.is_floating_point():
        return values.double()
    return state[f"qmap{number}"].cpu().double()[values.long()] * scales_by_value(state, number)
