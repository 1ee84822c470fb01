"""When paged state moves, with the CPU standing in for a GPU. `test_gpu.py` has a real one."""

import copy
from types import SimpleNamespace

import pytest
import torch

import nybble
import nybble.functional as F
from nybble import optim
from nybble.optim.engine import placement

from support.training import make_params, parameters_of, train

pytestmark = pytest.mark.filterwarnings("ignore:paging has no effect")
SHAPES = [(100_000,)] * 3
SIZE = 400_000  # of one state tensor
FULL = 8_000_000  # which is nearly all of the capacity


@pytest.fixture
def gpu(monkeypatch):
    """The test sets the `peak`. Only what `get_paged` gave counts as being on the host."""
    gpu, pinned = SimpleNamespace(peak=0), torch.utils.weak.WeakIdKeyDictionary()

    def get_paged(*args, **kwargs):
        pinned[tensor := F.get_paged(*args, **kwargs)] = True
        return tensor

    monkeypatch.setattr(placement, "_GPU_TYPES", ("cpu",))
    monkeypatch.setattr(placement, "_peak", lambda device: gpu.peak)
    monkeypatch.setattr(placement, "_capacity", lambda device: FULL / placement.NEARLY_FULL)
    monkeypatch.setattr(placement, "get_paged", get_paged)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor in pinned)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    return gpu


def on_gpu(optimizer):
    return sum(not state["state1"].is_pinned() for state in optimizer.state.values())


def test_state_leaves_as_the_rest_grows_and_no_further(gpu):
    optimizer, counts = optim.PagedLion(make_params(shapes=SHAPES)), []
    for step, room in enumerate([9, 3, 2.5, 2.5, 2.5, 9, 1, -1]):
        gpu.peak = max(gpu.peak, int(FULL - room * SIZE) + on_gpu(optimizer) * SIZE)
        if step == 6:  # as after `reset_peak_memory_stats`
            gpu.peak = FULL - room * SIZE + on_gpu(optimizer) * SIZE
        found = train(optimizer, 1, step)
        counts.append(on_gpu(optimizer))
    assert counts == [3, 3, 2, 2, 2, 2, 1, 0]
    assert torch.equal(found, train(optim.Lion(make_params(shapes=SHAPES)), 8))


@pytest.mark.parametrize("accelerates", [False, True])
def test_state_leaves_before_a_larger_batch_and_returns_if_there_was_room(
    gpu, monkeypatch, accelerates
):
    monkeypatch.setattr(placement, "_allocated", lambda _: FULL // 2 + on_gpu(optimizer) * SIZE)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    nybble.quantize_model(model, "nf4", method="absmax")
    if accelerates:
        nybble.accelerate(model, compute="int8")
    optimizer, gpu.peak = optim.PagedLion(make_params(shapes=SHAPES)), FULL // 2 + SIZE

    def after(rows, mode=torch.enable_grad):
        with mode():
            model(torch.ones(rows, 1, 64))
        return on_gpu(optimizer)

    after(512)
    train(optimizer, 1)
    # A pass has taken SIZE, and there is room for ten times that.
    assert [after(rows, torch.inference_mode) for rows in (512, 1300, 1500, 2048)] == [3, 3, 1, 0]
    train(optimizer, 1, 1)
    assert [on_gpu(optimizer), after(1500)] == [3, 1]
    found = train(optimizer, 1, 2)
    assert [on_gpu(optimizer), after(1500)] == [3, 3]
    assert torch.equal(found, train(optim.Lion(make_params(shapes=SHAPES)), 3))


def test_new_and_loaded_state_leaves_room_for_a_pass(gpu):
    source = optim.PagedLion(make_params(shapes=SHAPES))
    resumed = optim.PagedLion(parameters_of(source))
    gpu.peak = FULL - 2 * SIZE
    train(source, 1)
    assert on_gpu(source) == 2
    resumed.load_state_dict(source.state_dict())
    assert on_gpu(resumed) == 0
    train(resumed, 1)
    assert on_gpu(resumed) == 2


def test_state_that_is_made_anew_takes_the_room_of_the_old(gpu):
    optimizer, gpu.peak = optim.PagedLion(make_params(shapes=SHAPES)), FULL - 3 * SIZE
    train(optimizer, 2)
    optimizer.state.clear()
    train(optimizer, 2)
    assert on_gpu(optimizer) == 3


def test_state_moves_on_request(gpu, monkeypatch):
    optimizer = optim.PagedLion8bit(make_params(shapes=SHAPES))
    train(optimizer, 1)
    optimizer.page_out()
    train(optimizer, 1, 1)
    assert on_gpu(optimizer) == 0
    optimizer.page_in()
    assert on_gpu(optimizer) == 3
    F.prefetch_tensor(next(iter(optimizer.state.values()))["state1"])

    monkeypatch.setenv("NYBBLE_PAGE_OUT", "1")
    twin = copy.deepcopy(optimizer)
    assert torch.equal(train(twin, 1, 2), train(optim.Lion8bit(make_params(shapes=SHAPES)), 3))
    assert on_gpu(twin) == 0
    with pytest.raises(ValueError, match="Lion was not made with is_paged=True"):
        optim.Lion(make_params()).page_out()
