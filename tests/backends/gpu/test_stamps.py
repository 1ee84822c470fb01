"""Scratch memory is not cleared, so a call must neither find a stamp in it nor leave one."""

import pytest
import torch

from nybble.backends.gpu.four_bit import tiles as four_bit_tiles
from nybble.backends.gpu.four_bit.product import fused_matmul
from nybble.backends.gpu.int8 import product as int8
from nybble.backends.gpu.int8 import tiles as int8_tiles
from nybble.backends.gpu.runtime import launch, split_sum
from nybble.backends.plan import Step

from support.plans import plan_of, run_plan, shipped_tiles
from support.products import CAPABILITY, Product, assert_int8_product


def with_scratch(plan, memory):
    """Make each run of `plan` get `memory`, of int64, for its scratch."""
    plan._allocators[plan._scratch.slot - plan._given] = lambda: memory.view(torch.uint8)
    return plan


def scratch_of(plan, word):
    return torch.full((plan._scratch.numel() // 8,), word, dtype=torch.int64, device=plan.device)


def int8_plan(device, scale=1):
    codes = torch.randint(-128, 128, (20, 2048), dtype=torch.int8, device=device)
    x, out = torch.randn(3, 2048, device=device) * scale, torch.empty(3, 20, device=device)
    tile, splits = (
        (int8_tiles.VENDOR, 1) if CAPABILITY == 75 else (shipped_tiles(int8_tiles)[-1][0], 2)
    )
    arguments = x, codes, torch.rand(20, device=device), None, 6.0, out
    return plan_of(lambda plan, *rest: int8.tiled_linear(plan, tile, splits, *rest), *arguments)


@pytest.mark.parametrize("garbage", [0, -1, 3, torch.iinfo(torch.int64).max])
def test_the_workspace_needs_no_clearing(triton_device, garbage, monkeypatch):
    monkeypatch.setattr(split_sum, "INTERPRETED", False)
    (tile, _), used = shipped_tiles(four_bit_tiles)[0], []

    def on_used_memory(*args):
        plan, tensors = plan_of(lambda plan, *rest: fused_matmul(plan, tile, 4, *rest), *args)
        used.append(used[0] if used else scratch_of(plan, garbage))
        run_plan(with_scratch(plan, used[0]), tensors)

    for _ in range(2):
        Product(2, (2 * tile.rows, 2048), torch.float16, triton_device).run(on_used_memory)


@pytest.mark.needs(launch.INTERPRETED)
@pytest.mark.parametrize("count", [0, 1])
def test_stamps_that_the_interpreter_freed_are_not_believed(triton_device, count):
    plan, (x, codes, scales, out) = int8_plan(triton_device)
    run_plan(with_scratch(plan, scratch_of(plan, split_sum.STAMP + count)), (x, codes, scales, out))
    assert_int8_product(out, x, codes, scales, None, 6.0)


@pytest.mark.parametrize("error", [None, torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_call_leaves_no_stamp_even_if_it_is_cut_short(triton_device, error):
    plan, tensors = int8_plan(triton_device, scale=10)
    memory = scratch_of(plan, 0)

    def interrupt(*_):
        assert (memory == split_sum.STAMP).any()
        if error:
            raise error

    with_scratch(plan, memory).main.insert(0, Step("", interrupt))
    if error:
        with pytest.raises(error):
            run_plan(plan, tensors)
    else:
        run_plan(plan, tensors)
    assert not (memory >> 8 == split_sum.STAMP >> 8).any()
