"""A Triton whose private APIs have changed costs speed and a warning, and nothing else."""

import sys

import pytest
import torch
import triton

import nybble
from nybble.internals import triton as internals
from nybble.ops.plans import forget_plans

from support.products import needs_hopper


@pytest.fixture(autouse=True)
def _checks_run_again():
    caches = internals.can_launch_directly, internals.gluon_kernels, internals._cache_for
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_this_triton_passes_the_checks():
    assert internals.can_launch_directly()
    assert internals._cache_for() is not None


def test_a_launcher_with_other_arguments_is_not_used(monkeypatch):
    def reordered(kernel, grid):
        return lambda *args, stream: kernel.run(stream, *grid, kernel.function, *args)

    monkeypatch.setattr(triton.compiler.CompiledKernel, "__getitem__", reordered)
    with pytest.warns(RuntimeWarning, match="Triton's launcher") as warned:
        assert [internals.can_launch_directly() for _ in range(2)] == [False, False]
    assert len(warned) == 1


def test_without_the_cache_on_disk_a_kernel_is_built_again(monkeypatch):
    monkeypatch.delattr(triton.runtime.cache, "get_cache_manager")
    with pytest.warns(RuntimeWarning, match="cache on disk") as warned:
        found = [internals.cached_on_disk("ab", "file", lambda x=x: x) for x in (b"1", b"2")]
    assert (found, len(warned)) == ([b"1", b"2"], 1)


def products(batch, columns=4096):
    torch.manual_seed(0)
    x = torch.randn(batch, columns, device="cuda", dtype=torch.bfloat16) * 2
    sizes = columns, 4096
    layers = nybble.nn.LinearNF4(*sizes), nybble.nn.Linear8bitLt(*sizes, True, False, 6.0)
    forget_plans()
    return [layer.cuda()(x) for layer in layers]


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 100, 512])
def test_tritons_own_launches_give_the_same_bits(monkeypatch, batch):
    expected = products(batch)
    with monkeypatch.context() as patch:
        patch.setattr(internals, "can_launch_directly", lambda: False)
        torch.testing.assert_close(products(batch), expected, rtol=0, atol=0)


@pytest.mark.gpu
@needs_hopper
def test_without_gluon_other_kernels_multiply(monkeypatch):
    expected = products(512, 4224)  # the CUDA kernel does not take such rows
    internals.gluon_kernels.cache_clear()
    monkeypatch.setitem(sys.modules, "triton.experimental.gluon.nvidia.hopper", None)
    with pytest.warns(RuntimeWarning, match="Gluon"):
        torch.testing.assert_close(products(512, 4224), expected, rtol=0.02, atol=0.03)
