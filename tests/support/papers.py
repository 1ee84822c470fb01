"""The rules that `torch.optim` lacks, transcribed from their papers for float64 parameters."""

import math

import torch


class Paper(torch.optim.Optimizer):
    """`rule(state, param, grad, t, **settings)` returns what to subtract, before `lr`."""

    def __init__(self, params, rule, lr, **settings):
        super().__init__(params, {"lr": lr})
        self.rule, self.settings = rule, settings

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                state["t"] = state.get("t", 0) + 1
                param -= group["lr"] * self.rule(
                    state, param, param.grad, state["t"], **self.settings
                )


def average(state, key, beta, sample):
    state[key] = beta * state.get(key, 0) + (1 - beta) * sample
    return state[key]


def trusted(direction, param, max_unorm):
    if not max_unorm or not param.any():
        return direction
    return direction * min(1, max_unorm * param.norm() / direction.norm())


def lion(state, param, grad, t, betas=(0.9, 0.99), weight_decay=0):
    blend = betas[0] * state.get("m", 0) + (1 - betas[0]) * grad
    average(state, "m", betas[1], grad)
    return blend.sign() + weight_decay * param


def lamb(
    state, param, grad, t, *, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, max_unorm=1,
    bias_correction=True, amsgrad=False, adam_w_mode=True,
):  # fmt: skip
    if not adam_w_mode:
        grad, weight_decay = grad + weight_decay * param, 0
    m, v = average(state, "m", betas[0], grad), average(state, "v", betas[1], grad**2)
    if amsgrad:
        v = state["peak"] = state.get("peak", v).maximum(v)
    if bias_correction:
        m, v = m / (1 - betas[0] ** t), v / (1 - betas[1] ** t)
    return trusted(m / (v.sqrt() + eps), param, max_unorm) + weight_decay * param


def lars(
    state, param, grad, t, momentum=0, dampening=0, weight_decay=0, nesterov=False, max_unorm=0.02
):
    grad = grad + weight_decay * param
    state["m"] = grad if t == 1 else momentum * state["m"] + (1 - dampening) * grad
    return trusted(grad + momentum * state["m"] if nesterov else state["m"], param, max_unorm)


def ademamix(
    state, param, grad, t, *, betas=(0.9, 0.999, 0.9999), alpha=5, t_alpha=None, t_beta3=None,
    eps=1e-8, weight_decay=0.01,
):  # fmt: skip
    beta1, beta2, beta3 = betas
    if t_alpha:
        alpha = min(t * alpha / t_alpha, alpha)
    if t_beta3 and t < t_beta3:
        start, end, share = math.log(beta1), math.log(beta3), t / t_beta3
        beta3 = math.exp(start * end / ((1 - share) * end + share * start))
    fast = average(state, "m1", beta1, grad) / (1 - beta1**t)
    v = average(state, "v", beta2, grad**2) / (1 - beta2**t)
    slow = average(state, "m2", beta3, grad)
    return (fast + alpha * slow) / (v.sqrt() + eps) + weight_decay * param
