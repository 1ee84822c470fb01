"""Scratch memory is not cleared, so a call must neither find a stamp in it nor leave one."""

from functools import partial
from unittest import mock

import pytest
import torch

from nybble import ops
from nybble.backends.gpu.four_bit import tiles as four_bit_tiles
from nybble.backends.gpu.four_bit.product import fused_matmul
from nybble.backends.gpu.int8 import product as int8
from nybble.backends.gpu.runtime import launch, replay, split_sum

from support.numerics import ROUNDING_ERROR, on_reference, relative_error
from support.products import Product


def int8_arguments(device, scale=1):
    weight = torch.randint(-128, 128, (20, 2048), dtype=torch.int8, device=device)
    x = torch.randn(3, 2048, device=device) * scale
    return x, weight, torch.rand(20, device=device), None, 6.0


@pytest.mark.parametrize("garbage", [0, -1, 3, torch.iinfo(torch.int64).max])
def test_the_workspace_needs_no_clearing(triton_device, garbage, monkeypatch):
    tile, _ = four_bit_tiles.shipped_tiles()[0]
    used = split_sum.workspace(2, 4, tile.batch * tile.rows, triton_device).fill_(garbage)
    fused_matmul.forget()
    monkeypatch.setattr(split_sum, "workspace", lambda *args: used)
    for _ in range(2):
        Product(2, (2 * tile.rows, 2048), torch.float16, triton_device).run(
            partial(fused_matmul, tile, 4)
        )


@pytest.mark.skipif(not launch.INTERPRETED, reason="Triton's interpreter is off")
@pytest.mark.parametrize("count", [0, 1])
def test_stamps_that_the_interpreter_freed_are_not_believed(triton_device, count, monkeypatch):
    def used_memory(words, dtype, device):
        return torch.full((words,), split_sum.STAMP + count, dtype=dtype, device=device)

    monkeypatch.setattr(split_sum, "scratch", mock.Mock(side_effect=used_memory))
    arguments = int8_arguments(triton_device)
    result, expected = ops.int8_linear(*arguments), on_reference(ops.int8_linear, *arguments)
    assert split_sum.scratch.call_count == 2  # the marks and the workspace
    assert relative_error(result, expected) < ROUNDING_ERROR[result.dtype]


@pytest.mark.parametrize("step", ["_gather", "_multiply"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_call_that_is_cut_short_leaves_no_marks(triton_device, step, error, monkeypatch):
    marks = torch.zeros(2048, dtype=torch.int64, device=triton_device)

    def fail(*_):
        assert (marks == split_sum.STAMP).any()
        raise error

    monkeypatch.setattr(split_sum, "unstamped", lambda *_: marks)
    monkeypatch.setattr(int8, step, fail)
    int8.tiled_linear.forget()
    with pytest.raises(error):
        ops.int8_linear(*int8_arguments(triton_device, scale=10))
    assert not marks.any()


def test_a_replay_that_is_cut_short_clears_its_scratch(monkeypatch):
    memory = torch.ones(256, dtype=torch.uint8)
    kernels = mock.Mock(), mock.Mock(run=mock.Mock(side_effect=KeyboardInterrupt))
    steps = [replay._Step(kernel, (1, 1, 1), [None], [(0, 0, 16, None)]) for kernel in kernels]
    monkeypatch.setattr(replay, "torch", mock.Mock(empty=lambda *_, **__: memory))
    monkeypatch.setattr(replay, "_prepare_thread", mock.Mock())
    with pytest.raises(KeyboardInterrupt):
        replay._Plan(steps, len(memory), memory.device).run([])
    assert kernels[0].run.call_args.args[-1] == memory.data_ptr() + 16
    assert not memory.any()
