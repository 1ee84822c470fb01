"""What a program may change between two steps, which reuse each other's checks."""

import copy
import weakref
from unittest import mock

import pytest
import torch

from nybble import optim
from nybble.backends.gpu.optimizer import step
from nybble.optim.engine import job

from support.products import needs_nvidia
from support.training import flat, make_params, parameters_of, set_gradients, train

STEADY = 3  # the first step that runs on fingerprints


@pytest.mark.parametrize("name", ["AdamW8bit", "AdEMAMix8bit", "LAMB32bit"])
def test_steady_steps_are_not_checked_in_full_again(layer_device, name):
    optimizer = getattr(optim, name)(make_params(layer_device))
    train(optimizer, STEADY - 1)
    optimizer.param_groups[0]["lr"] /= 2
    with mock.patch.object(job, "check_batch") as check:
        train(optimizer, 2)
    check.assert_not_called()
    assert [state["step"] for state in optimizer.state.values()] == [STEADY + 1] * 3


def test_no_tensor_is_kept_alive():
    optimizer = optim.AdamW8bit(make_params(shapes=[(5000,)] * 2))
    train(optimizer, STEADY)
    param = optimizer.param_groups[0]["params"].pop()
    state = optimizer.state.pop(param)
    watched = [weakref.ref(item) for item in (param, param.grad, state["state1"], state["absmax2"])]
    del param, state
    assert [reference() for reference in watched] == [None] * 4


def change(kind, optimizer):
    (group,), states = optimizer.param_groups, optimizer.state
    first, second, *_ = group["params"]
    state = states[second]
    if kind == "swapped state":
        states[first], states[second] = state, states[first]
    elif kind == "replaced state":
        state["state1"] = state["state1"].flip(0)
    elif kind == "moved state":
        state["absmax2"].data = state["absmax2"] * 2
    elif kind == "strided state":
        state["state1"].t_()
    elif kind == "cleared state":
        state.clear()
    elif kind == "float state":
        states[second] = {"step": STEADY} | {f"state{n}": torch.ones_like(second) for n in (1, 2)}
    elif kind == "count":
        state["step"] = 50
    elif kind == "moved parameter":
        second.data = second.data * 2
    elif kind == "dtype":
        second.data, second.grad = second.data.bfloat16(), second.grad.bfloat16()
    elif kind == "strided gradient":
        second.grad = second.grad.t()
    elif kind == "shared gradient":
        second.grad = first.grad
    elif kind == "no gradient":
        first.grad = None
    elif kind == "order":
        group["params"].reverse()
    elif kind == "listed twice":
        group["params"][0] = second
    elif kind == "new group":
        optimizer.add_param_group({"params": [group["params"].pop(0)], "lr": 0.5})
    elif kind == "override":
        optimizer.mng.override_config(second, "lr", 0.5)
    else:
        group.update(kind)


@pytest.mark.parametrize(
    "kind",
    [
        *("swapped state", "replaced state", "moved state", "strided state", "cleared state"),
        *("float state", "count", "moved parameter", "dtype", "strided gradient"),
        *("shared gradient", "no gradient", "order", "listed twice", "new group", "override"),
        *({"amsgrad": True}, {"max_unorm": 1e-3}, {"maximize": True}),
    ],
    ids=str,
)
def test_a_change_acts_as_in_an_optimizer_that_remembers_nothing(layer_device, kind):
    steady = optim.AdamW8bit(make_params(layer_device, shapes=[(70, 70)] * 3 + [(9,)]), lr=0.1)
    train(steady, STEADY)
    results = []
    for optimizer in (copy.deepcopy(steady), steady):
        params = parameters_of(optimizer)
        set_gradients(params, STEADY)
        change(kind, optimizer)
        for _ in range(STEADY):
            optimizer.step()
        results.append(flat(params))
    assert torch.equal(*results)


def spoil(fault, optimizer, param):
    state, group = optimizer.state[param], optimizer.param_groups[1]
    if fault == "sparse":
        param.grad = param.grad.to_sparse()
    elif fault == "lr":
        group["lr"] = -0.1
    elif fault in ("state1", "absmax2"):
        state[fault] = state[fault][:-1]
    elif fault == "resized":
        state["state2"].resize_(4999)
    elif fault == "reshaped":
        state["state2"].data = state["state2"].view(50, 100)
    elif fault == "retyped":
        state["absmax1"].data = state["absmax1"].view(torch.int32)
    elif fault == "grown":
        param.data = param.data.repeat(2)
        param.grad = torch.ones_like(param)
    elif fault == "negative":
        state["step"] = -1
    elif fault == "missing":
        del state["absmax2"]
    elif fault == "device":
        state["state2"] = state["state2"].to("meta")
    elif fault == "expanded":
        param.data = param.data[:1].expand(5000)
    elif fault == "freed":
        state["state2"].untyped_storage().resize_(0)
    elif fault == "freed view":
        param.grad = torch.ones(6000)[1000:]
        param.grad.untyped_storage().resize_(0)
    else:
        group["stochastic_rounding"] = True
        param.data, param.grad = param.data.to(fault), None
        param.grad = torch.ones_like(param)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("sparse", "is sparse"),
        ("lr", "lr must be"),
        ("state1", r"state1, for the parameter of shape \(5000,\), must hold 5000 values"),
        ("absmax2", "absmax2.* must hold 20 values"),
        ("resized", "state2.* must hold 5000 values"),
        ("reshaped", r"state2.* has shape \(50, 100\)"),
        ("retyped", "absmax1.* must be torch.float32, got torch.int32"),
        ("grown", "state1.* must hold 10000 values"),
        ("negative", "step must not be negative"),
        ("missing", "absmax2.* must be a tensor"),
        ("device", "state2.* is on meta"),
        ("expanded", "is expanded"),
        ("freed", "no memory of its own"),
        ("freed view", "no memory of its own"),
        (torch.float64, "must be float32, float16 or bfloat16, got torch.float64"),
        (torch.float16, "stochastic_rounding is for bfloat16"),
    ],
)
@pytest.mark.parametrize("steps", [1, STEADY])
def test_a_fault_in_the_last_parameter_stops_the_step_before_the_first(fault, message, steps):
    first, last = make_params(shapes=[(5000,)] * 2)
    optimizer = optim.AdamW8bit([{"params": [first]}, {"params": [last], "lr": 0.1}])
    before = train(optimizer, steps)[:5000]
    spoil(fault, optimizer, last)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert torch.equal(flat([first]), before)
    assert optimizer.state[first]["step"] == steps


@pytest.mark.gpu
@needs_nvidia
def test_addresses_are_sent_to_the_gpu_again_only_if_they_or_the_stream_change():
    optimizer = optim.AdamW8bit(params := make_params("cuda", shapes=[(5000,)] * 2))
    train(optimizer, STEADY)
    with mock.patch.object(step, "_upload", wraps=step._upload) as upload:
        optimizer.step()
        assert upload.call_count == 0
        params[0].grad = params[0].grad.clone()
        optimizer.step(), optimizer.step()
        assert upload.call_count == 1
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            optimizer.step()
        torch.cuda.synchronize()
        assert upload.call_count == 2
