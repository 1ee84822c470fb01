"""Small models with adapters, and their steps with and without `accelerate`."""

import collections
import contextlib
import copy
from unittest import mock

import peft
import torch

import nybble
from nybble.ops.op import Op

from support.families import model_of
from support.numerics import relative_error


def lora(**options):
    """B is not zero, so that every gradient depends on every other tensor."""
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(**usual | {"task_type": "CAUSAL_LM"} | options)


def base_of(family="llama", device="cpu", format="nf4", dtype=torch.float32, **changes):
    model = model_of(family, device, **{"initializer_range": 0.08} | changes).to(dtype)
    if family != "gemma2":  # which caps its scores
        model.set_attn_implementation("sdpa")
    if format:
        nybble.quantize_model(model, format, method="absmax")
    return model


def tuned(*args, adapter=None, **options):
    return peft.get_peft_model(base_of(*args, **options), adapter or lora()).train()


def batch(device="cpu", rows=2, length=12):
    tokens = torch.randint(4, 96, (rows, length), generator=torch.Generator().manual_seed(3))
    labels = tokens.clone()
    labels[0, :4] = -100
    return {"input_ids": tokens.to(device), "labels": labels.to(device)}


def step(model, inputs, loss_of=lambda out: out.loss, autocast=None):
    """Return the loss, and each gradient by name."""
    torch.manual_seed(5)
    model.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, autocast, autocast is not None):
        loss = loss_of(model(**inputs))
    loss.backward()
    named = model.named_parameters()
    return {"loss": loss.detach()} | {name: x.grad for name, x in named if x.grad is not None}


def assert_same_step(found, expected, limit=2e-5):
    assert found.keys() == expected.keys()
    assert len(found) > 1
    for name, value in expected.items():
        assert found[name].dtype == value.dtype
        assert relative_error(found[name], value) < limit, name


@contextlib.contextmanager
def counting_ops():
    counts, call = collections.Counter(), Op.__call__

    def counted(op, *args, **kwargs):
        counts[op.name] += 1
        return call(op, *args, **kwargs)

    with mock.patch.object(Op, "__call__", counted):
        yield counts


def compare(model, inputs=None, *args, limit=2e-5, options=None, **kwargs):
    """Hold an accelerated copy's step against the model's, and return how often each op ran."""
    inputs = inputs or batch(next(model.parameters()).device)
    nybble.accelerate(twin := copy.deepcopy(model), **options or {})
    with counting_ops() as counts:
        found = step(twin, inputs, *args, **kwargs)
    assert_same_step(found, step(model, inputs, *args, **kwargs), limit)
    return counts
