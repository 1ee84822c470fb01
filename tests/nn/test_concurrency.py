"""Layers and optimizers in several threads, CUDA streams and worker processes at once."""

import contextlib
import copy
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import nybble.functional as F
from nybble import optim
from nybble.nn import EmbeddingNF4, Linear8bitLt, LinearNF4

from support.datasets import Encoded
from support.numerics import assert_same_bits, relative_error
from support.training import flat, make_params, set_gradients

THREADS = 4


def make_model(width):
    return nn.Sequential(
        LinearNF4(width, width), Linear8bitLt(width, 256, has_fp16_weights=False, threshold=2.0)
    )


def in_threads(work, device):
    """Return `work(index)` of threads that start together, each on a stream of its own."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    is_gpu = device.type == "cuda"

    def started(index):
        with torch.cuda.stream(torch.cuda.Stream()) if is_gpu else contextlib.nullcontext():
            barrier.wait()
            if is_gpu:
                torch.cuda._sleep(50_000_000)  # lets the queues fill, so that they run side by side
            return work(index)

    if is_gpu:
        torch.cuda.synchronize()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(started, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
        if is_gpu:
            torch.cuda.synchronize()


@pytest.mark.parametrize("batches", [(1, 1, 1, 1), (1, 4, 40, 300), (16, 16, 40, 40)])
def test_threads_share_a_model(fast_device, batches):
    width = 4096 if fast_device.type == "cuda" else 256  # a GPU splits long rows, in a workspace
    model = make_model(width).to(fast_device, torch.bfloat16).requires_grad_(False)
    inputs = [torch.randn(batch, width).to(fast_device, torch.bfloat16) * 2 for batch in batches]
    results = in_threads(lambda index: [model(inputs[index]) for _ in range(20)], fast_device)
    for outputs, x in zip(results, inputs, strict=True):
        assert_same_bits(torch.stack(outputs), model(x).expand(20, -1, -1))


def test_threads_quantize_and_step_their_own_tensors(fast_device):
    def prepared():
        groups = [make_params(fast_device, shapes=[(300, 256), (5000,)]) for _ in range(THREADS)]
        for index, params in enumerate(groups):
            set_gradients(params, index)
        return groups

    def work(params):
        optimizer = optim.LAMB8bit(params, lr=0.1, max_unorm=0.5)
        for _ in range(3):
            optimizer.step()
            params[0].grad = F.dequantize_4bit(
                *F.quantize_nf4(params[0].grad, None, None, 64, True)
            )
            params[1].grad = F.dequantize_blockwise(*F.quantize_blockwise(params[1].grad))

    together, alone = prepared(), prepared()
    in_threads(lambda index: work(together[index]), fast_device)
    for params, twins in zip(together, alone, strict=True):
        work(twins)
        assert torch.equal(flat(params), flat(twins))


def test_threads_may_race_for_the_call_that_quantizes():
    x = torch.randn(2, 1024)
    for _ in range(5):
        model = make_model(1024)
        expected = copy.deepcopy(model)(x)
        for result in in_threads(lambda _, model=model: model(x), x.device):
            assert_same_bits(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 16, 64, 300, 600])
def test_a_thread_that_has_never_used_the_gpu(batch):
    x = torch.randn(batch, 4096, device="cuda", dtype=torch.bfloat16)
    for layer in make_model(4096).to("cuda", torch.bfloat16).requires_grad_(False):
        expected = [layer(x) for _ in range(3)][-1]
        with ThreadPoolExecutor(1) as pool:
            assert_same_bits(pool.submit(layer, x).result(), expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("start", "ours", "theirs"),
    [
        ("fork", "cpu", "cpu"),
        ("spawn", "cpu", "cpu"),
        pytest.param("fork", "cuda", "cpu", marks=pytest.mark.gpu),
        pytest.param("spawn", "cuda", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_data_loader_workers_run_layers(start, ours, theirs):
    model = nn.Sequential(EmbeddingNF4(50, 512), *make_model(512)).cpu()
    tokens = torch.randint(50, (4, 40))
    # By the time of a fork, this process has started its threads or its GPU.
    expected = list(Encoded(copy.deepcopy(model), tokens, ours))
    gc.collect()  # a forked worker must not be the one to free GPU memory
    loader = torch.utils.data.DataLoader(
        Encoded(model, tokens, theirs),
        batch_size=None,
        num_workers=2 if start == "fork" else 1,
        multiprocessing_context=start,
        timeout=120,
    )
    for result, wanted in zip(loader, expected, strict=True):
        # On another backend, a value near the border between two int8 codes may get the other.
        assert relative_error(result, wanted) <= (0 if ours == theirs else 3e-3)
