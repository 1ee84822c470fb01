"""Memory stays flat over a long run, and grows in proportion with the tensors."""

import gc
import itertools
import sys

import psutil
import pytest
import torch
from torch import nn

import nybble.functional as F
from nybble import optim
from nybble.nn import Linear8bitLt, LinearNF4

from support.products import HALF


def in_use(device):
    """Return Python's objects, the process's bytes and the GPU's bytes."""
    sys._clear_type_cache()  # it keeps thousands of the names that C code looks up
    gc.collect()
    on_gpu = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    return sys.getallocatedblocks(), psutil.Process().memory_info().rss, on_gpu


@pytest.mark.usefixtures("one_thread")
def test_memory_is_flat_over_3000_steps(layer_device):
    model = nn.Sequential(
        LinearNF4(64, 64), Linear8bitLt(64, 64, has_fp16_weights=False, threshold=1.0)
    ).to(layer_device)
    optimizer = optim.AdamW8bit([layer.bias for layer in model], min_8bit_size=0)
    inputs = itertools.cycle([torch.randn(batch, 64).to(layer_device) for batch in (1, 16)])

    def train(steps):
        for x in itertools.islice(inputs, steps):
            with torch.no_grad():
                model[0](x)  # inference takes another path
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    train(200)
    before = in_use(layer_device)
    train(3000)
    objects, resident, on_gpu = (b - a for a, b in zip(before, in_use(layer_device), strict=True))
    assert all(state["step"] == 3200 for state in optimizer.state.values())
    assert objects < 1000
    assert resident < 1 << 20
    assert on_gpu <= 0


def peak_bytes(work, device):
    """Return the most that `work` has allocated through PyTorch at any time."""
    work()  # the first call builds tables
    if device.type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        work()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def round_trip(weight):
    return lambda: F.dequantize_4bit(*F.quantize_nf4(weight, compress_statistics=True))


def blockwise_round_trip(weight):
    return lambda: F.dequantize_blockwise(*F.quantize_blockwise(weight))


def first_step(weight):
    param = nn.Parameter(weight)
    param.grad = weight.clone()
    return lambda: optim.AdamW8bit([param]).step()


def building_and_running(make):
    def prepare(weight):
        def work():
            layer = make(*reversed(weight.shape), bias=False, device="meta")
            layer.load_state_dict({"weight": weight}, assign=True)
            layer(weight[:4])

        return work

    return prepare


def int8_layer(*shape, **options):
    return Linear8bitLt(*shape, has_fp16_weights=False, threshold=6.0, **options)


@pytest.mark.parametrize(
    ("prepare", "bytes_a_weight"),
    [
        pytest.param(round_trip, 2.7, id="nf4"),
        pytest.param(blockwise_round_trip, 3.1, id="blockwise"),
        pytest.param(first_step, 2.1, id="adamw"),
        pytest.param(building_and_running(LinearNF4), 0.8, id="nf4 layer"),
        pytest.param(building_and_running(int8_layer), 3.1, id="int8 layer"),
    ],
)
def test_ten_times_the_size_takes_ten_times_the_memory(layer_device, prepare, bytes_a_weight):
    dtype = HALF if layer_device.type == "cuda" else torch.bfloat16
    weights = [torch.randn(rows, 1024).to(layer_device, dtype) for rows in (1024, 10240)]
    usual, tenfold = (peak_bytes(prepare(weight), layer_device) for weight in weights)
    assert usual < tenfold <= 10.1 * usual
    assert tenfold < bytes_a_weight * weights[1].numel()
