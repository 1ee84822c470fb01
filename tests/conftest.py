"""The `device` fixture runs a test once on each backend, so that all share one list of cases."""

import contextlib
import os
import random

import pytest
import torch

# Triton reads this when it is imported. Where there is a GPU, the real kernels run instead.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import nybble
from nybble.backends.cpu import builds

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
CPU_BUILDS = [f"cpu-{isa}" for isa in builds.ISAS]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(needs_gpu)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(autouse=True, scope="session")
def _share_the_cores():
    # Two threads test the threading; one for each core would crowd the other workers.
    torch.set_num_threads(2)


@contextlib.contextmanager
def running_on(name):
    if name == "gpu":
        with nybble.use_backend("triton"):
            yield torch.device("cuda", 0)
        return
    if name == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton's interpreter is off")
    backend, _, isa = name.partition("-")
    if isa and isa not in builds.supported_isas():
        pytest.skip(f"this CPU has no {isa}")
    with pytest.MonkeyPatch.context() as patch, nybble.use_backend(backend):
        if isa:
            patch.setenv("NYBBLE_CPU_ISA", isa)
        builds.library.cache_clear()
        yield torch.device("cpu")
    builds.library.cache_clear()


@pytest.fixture(params=["reference", *CPU_BUILDS, "triton", GPU])
def device(request):
    """Force each backend in turn, and give the device for its tensors."""
    with running_on(request.param) as found:
        yield found


@pytest.fixture(params=["reference", *CPU_BUILDS, GPU])
def fast_device(request):
    """Like `device`, for work that is too large for Triton's interpreter."""
    with running_on(request.param) as found:
        yield found


@pytest.fixture(params=["cpu", GPU])
def layer_device(request):
    """The backends that users get by default, for what sits above the ops."""
    return torch.device("cuda", 0) if request.param == "gpu" else torch.device("cpu")


@pytest.fixture(params=["triton", GPU])
def triton_device(request):
    with running_on(request.param) as found:
        yield found


@pytest.fixture(scope="session")
def bnb():
    import bitsandbytes

    assert bitsandbytes.__version__ == "0.50.2"
    return bitsandbytes
