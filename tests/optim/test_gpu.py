"""What only a GPU can show of the optimizers."""

import copy
import gc
from unittest import mock

import pytest
import torch

import nybble
from nybble import optim

from support.numerics import relative_error
from support.training import assert_took_adamws_first_step, flat, make_params, set_gradients, train

pytestmark = pytest.mark.gpu
LARGE = [(1000, 1001), (300, 1024), (5000,), (7,)]


@pytest.fixture
def paged_out(monkeypatch):
    monkeypatch.setenv("NYBBLE_PAGE_OUT", "1")


@pytest.fixture
def small_gpu():
    """PyTorch may allocate 1 GiB more than it holds now. `fill` takes a share of all that."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allowed = torch.cuda.memory_reserved() + (1 << 30)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    def fill(share, beside):
        values = [value for state in beside.state.values() for value in state.values()]
        held = sum(item.nbytes for item in values if torch.is_tensor(item) and item.is_cuda)
        size = int(share * allowed) - (torch.cuda.memory_allocated() - held)
        torch.cuda.empty_cache()
        torch.empty(size, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()

    yield fill
    torch.cuda.set_per_process_memory_fraction(1.0)


def places(optimizer):
    return [state["state1"].device.type for state in optimizer.state.values()]


def requested(when):
    return torch.cuda.memory_stats()[f"requested_bytes.all.{when}"]


def test_one_launch_serves_many_tensors():
    from nybble.backends.gpu.optimizer import step

    params = make_params("cuda", torch.bfloat16, [(4096 + 7 * index,) for index in range(300)])
    optimizer = optim.AdamW8bit([{"params": params[:100]}, {"params": params[100:]}], lr=0.1)
    start = flat(params)
    spying = mock.patch.object(step, "_upload", wraps=step._upload)  # once for each launch
    with nybble.use_backend("triton"), spying as spy:
        train(optimizer, 1)
    assert spy.call_count == 1
    assert_took_adamws_first_step(params, start, 0.1)


@pytest.mark.parametrize(
    "settings",
    [{}, {"is_paged": True}, {"block_wise": False, "percentile_clipping": 5, "max_unorm": 1}],
)
@pytest.mark.parametrize("stays_out", "01")
def test_a_step_neither_waits_nor_allocates_much(monkeypatch, settings, stays_out):
    monkeypatch.setenv("NYBBLE_PAGE_OUT", stays_out)
    params = make_params("cuda", torch.bfloat16, LARGE)
    optimizer = optim.AdamW8bit(params, **settings)
    train(optimizer, 2)
    start = flat(params)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = requested("current")
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert requested("peak") - before < 150_000
    assert (flat(params) - start) @ flat(param.grad for param in params) < 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [("AdamW8bit", {}), ("AdamW32bit", {}), ("AdEMAMix8bit", {"block_wise": False})],
)
@pytest.mark.usefixtures("paged_out")
def test_paged_out_state_stays_on_the_host_and_gives_the_same_bits(name, settings):
    plain = getattr(optim, name)(make_params("cuda", torch.bfloat16, LARGE), **settings)
    expected = train(plain, 6)
    params = make_params("cuda", torch.bfloat16, LARGE)
    set_gradients(params, 0)
    gc.collect()
    before, paged = (
        requested("current"),
        getattr(optim, f"Paged{name}")(params, **settings),
    )
    train(paged, 3)
    assert requested("current") - before < 60_000  # the two small parameters' state

    resumed = type(paged)(copy.deepcopy(params), **settings)
    resumed.load_state_dict(paged.state_dict())
    for optimizer in (copy.deepcopy(paged), resumed, paged):
        assert torch.equal(train(optimizer, 3, 3), expected)
        assert optimizer.state[optimizer.param_groups[0]["params"][0]]["state1"].is_pinned()


def test_paged_state_is_on_the_gpu_until_that_is_nearly_full(small_gpu):
    expected = train(optim.AdamW8bit(make_params("cuda", shapes=LARGE)), 7)
    optimizer = optim.PagedAdamW8bit(make_params("cuda", shapes=LARGE))
    train(optimizer, 3)
    assert places(optimizer) == ["cuda"] * 4
    optimizer.page_out()
    train(optimizer, 1, 3)
    assert places(optimizer) == ["cpu", "cpu", "cuda", "cuda"]
    optimizer.page_in()
    train(optimizer, 1, 4)
    assert places(optimizer) == ["cuda"] * 4
    small_gpu(0.85, beside=optimizer)
    assert torch.equal(train(optimizer, 2, 5), expected)
    assert places(optimizer) == ["cpu", "cpu", "cuda", "cuda"]


def test_a_run_fits_whose_state_would_not(small_gpu):
    params = make_params("cuda", torch.bfloat16, [(1 << 23,)] * 6)  # with 384 MiB of state
    set_gradients(params, 0)
    optimizer = optim.PagedAdamW32bit(params)
    for step in range(4):
        small_gpu(0.7, beside=optimizer)
        optimizer.step()
        if step == 1:
            optimizer.load_state_dict(optimizer.state_dict())
    assert set(places(optimizer)) == {"cuda", "cpu"}


def test_a_sudden_large_batch_fits_where_it_would_without_the_state(small_gpu):
    layer = nybble.nn.LinearNF4(64, 1 << 13, bias=False).to("cuda", torch.float32)
    params = make_params("cuda", torch.bfloat16, [(1 << 22,)] * 6)  # with 192 MiB of state
    set_gradients(params, 0)
    optimizer = optim.PagedAdamW32bit(params)
    for rows in (1024, 1024, None, 1024):
        if rows is None:
            assert set(places(optimizer)) == {"cuda"}
            torch.cuda.empty_cache()
            allowed = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]
            rows = int(allowed - torch.cuda.memory_reserved() + (96 << 20)) >> 15
        layer(torch.ones(rows, 64, device="cuda"))
        optimizer.step()
    assert "cpu" in places(optimizer)


@pytest.mark.usefixtures("paged_out")
def test_a_checkpoint_waits_for_paged_state():
    params = make_params("cuda", torch.bfloat16, LARGE[:1])
    optimizer = optim.PagedAdamW8bit(params)
    train(optimizer, 1)
    torch.cuda._sleep(2 * 10**8)
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())["state"][0]["__bnb_optimizer_quant_state__"]
    torch.cuda.synchronize()
    assert torch.equal(saved["absmax1"], optimizer.state[params[0]]["absmax1"])


@pytest.mark.usefixtures("paged_out")
def test_freed_paged_state_is_not_reused_under_a_running_step():
    optimizer = optim.PagedAdamW8bit(make_params("cuda", torch.bfloat16, LARGE[:1]))
    train(optimizer, 1)
    torch.cuda._sleep(2 * 10**8)
    optimizer.step()
    optimizer.state.clear()
    fresh = [torch.zeros(LARGE[0], dtype=torch.uint8, pin_memory=True) for _ in range(4)]
    torch.cuda.synchronize()
    assert not any(tensor.any() for tensor in fresh)


@pytest.mark.usefixtures("paged_out")
def test_the_reference_streams_paged_state_too():
    with nybble.use_backend("reference"):
        results = [
            train(optim.AdamW8bit(make_params("cuda", shapes=LARGE), is_paged=paged), 3)
            for paged in (False, True)
        ]
    assert torch.equal(*results)
    start = flat(make_params(shapes=LARGE))
    exact = train(torch.optim.AdamW(make_params(shapes=LARGE)), 3)
    assert relative_error(results[0] - start, exact - start) < 0.03


def test_parameters_on_the_cpu_and_the_gpu_step_together():
    params = [*make_params("cuda", shapes=[(5000,)]), *make_params("cpu", shapes=[(5000,)])]
    optimizer = optim.AdamW8bit(params, lr=0.1)
    start = flat(params)
    train(optimizer, 1)
    assert_took_adamws_first_step(params, start, 0.1)


def test_capturing_a_step_is_refused():
    optimizer = optim.AdamW8bit(params := make_params("cuda"))
    train(optimizer, 1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        params[0].grad.mul_(2)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            optimizer.step()
