"""The `device` fixture runs a test once on each backend, so that all share one list of cases.

A case that this machine cannot run is deselected. pyproject.toml explains the markers that decide.

Under NYBBLE_BACKEND=sycl that list runs on the SYCL backend alone, with the tests marked `sycl`: on
the GPU if there is a build for it, and otherwise with each build in turn on the SYCL CPU device.
"""

import collections
import contextlib
import importlib.util
import os
import random
import tempfile
from unittest import mock

import pytest
import torch

# Triton reads this when it is imported. Where there is a GPU, the real kernels run instead.
if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Inductor would first compile a trial program for each instruction set, in ten seconds.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# `nybble quantize` notes there where each folder came from.
os.environ.setdefault("HF_ASSETS_CACHE", os.path.join(tempfile.gettempdir(), "nybble-test-assets"))
# What `nybble tune` has chosen on this machine must not change the tests.
os.environ["NYBBLE_CACHE"] = os.path.join(tempfile.gettempdir(), "nybble-test-choices")

import nybble
from nybble.backends.cpu import builds
from nybble.backends.sycl import builds as sycl_builds
from nybble.errors import BackendError
from nybble.ops import selection
from nybble.ops.plans import forget_plans

from support.plans import launching_on_addresses
from support.sampling import sample

HAS_GPU = torch.cuda.is_available()
GPU = [pytest.param("gpu", marks=pytest.mark.gpu)] if HAS_GPU else []
INTERPRETER = ["triton"] if os.environ.get("TRITON_INTERPRET") == "1" else []
CPU_BUILDS = [f"cpu-{isa}" for isa in builds.supported_isas()]
# These differ from avx512bw in their products alone.
PRODUCT_BUILDS = {"cpu-avx512", "cpu-avx512bf16", "cpu-amx"}
# These are slow, and run code that another setup, or a GPU, takes through every case.
STAND_INS = {"triton", "sycl-cpu", "sycl-nvidia"}
DEVICE_FIXTURES = ("device", "fast_device", "layer_device", "triton_device")


def sycl_setups():
    try:
        gpus = [name for name in selection.load_backend("sycl").device_types if name != "cpu"]
    except BackendError as error:
        raise pytest.UsageError(str(error)) from None
    return [f"sycl-{name}" for name in gpus or sycl_builds.built_targets()]


SYCL = sycl_setups() if os.environ.get("NYBBLE_BACKEND") == "sycl" else []
SYCL_GPUS = [kind for kind in sycl_builds.GPU_TARGETS if f"sycl-{kind}" in SYCL]


def pytest_configure(config):
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    if INTERPRETER:
        from support import interpreter

        interpreter.speed_up()
        stack.enter_context(launching_on_addresses())
    # Tests also make CPU tensors, and beside a GPU there need be no SYCL CPU device.
    for kind in SYCL_GPUS:
        stack.enter_context(mock.patch.dict(selection._FASTEST_FIRST, {kind: ("sycl",)}))
        stack.enter_context(nybble.use_backend(None))


def setup_of(item):
    """Return the name of what the test's device fixture runs on, if it has one."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return next((params[name] for name in DEVICE_FIXTURES if name in params), None)


def can_run(item):
    setup, marker = setup_of(item), item.get_closest_marker
    if marker("gpu") and not HAS_GPU:
        return False
    if marker("huge") and setup not in ("gpu", "sycl-cuda", "sycl-xpu"):
        return "NYBBLE_TEST_HUGE" in os.environ
    return all(mark.args[0] for mark in item.iter_markers("needs"))


def is_wanted_on_its_backend(item):
    setup = setup_of(item)
    if setup in PRODUCT_BUILDS:
        return bool(item.get_closest_marker("every_build"))
    return not any(setup in mark.args for mark in item.iter_markers("not_on"))


def belongs_to_this_run(item):
    if item.get_closest_marker("sycl"):
        return bool(SYCL)
    if SYCL and item.get_closest_marker("gpu"):
        is_tritons = item.path.parent.name == "gpu" or "triton_device" in item.fixturenames
        return "cuda" in SYCL_GPUS and not is_tritons
    return not SYCL or setup_of(item) in SYCL


def pytest_itemcollected(item):
    if setup_of(item) == "sycl-intel":  # each process would compile its kernels anew
        item.add_marker(pytest.mark.xdist_group("intel"))


def pytest_collection_modifyitems(config, items):
    kept, to_sample = set(), collections.defaultdict(list)
    for item in items:
        if belongs_to_this_run(item) and can_run(item) and is_wanted_on_its_backend(item):
            mark, setup = item.get_closest_marker("sampled"), setup_of(item)
            if mark and setup in {*STAND_INS, *mark.args}:
                to_sample[item.function, setup].append(item)
            else:
                kept.add(item)
    kept.update(*map(sample, to_sample.values()))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def _start_afresh():
    forget_plans()  # tests change what planners read
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(autouse=True, scope="session")
def _share_the_cores():
    # Two threads test the threading; one for each core would crowd the other workers.
    torch.set_num_threads(2)


@pytest.fixture
def one_thread():
    """Thousands of small operations crawl when test workers compete for the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def float_products(monkeypatch):
    """For tight limits on whole models, which AVX2's products in fixed point cannot meet."""
    if builds.active_isa() == "avx2":
        monkeypatch.setenv("NYBBLE_CPU_ISA", "portable")
    builds.library.cache_clear()
    yield
    builds.library.cache_clear()


@contextlib.contextmanager
def running_on(name):
    if name == "gpu":
        with nybble.use_backend("triton"):
            yield torch.device("cuda", 0)
        return
    backend, _, build = name.partition("-")
    if build in SYCL_GPUS:
        with nybble.use_backend("sycl"):
            yield torch.device(build, 0)
        return
    chosen = sycl_builds.library_on if backend == "sycl" else builds.library
    with pytest.MonkeyPatch.context() as patch, nybble.use_backend(backend):
        if build:
            patch.setenv("NYBBLE_SYCL_TARGET" if backend == "sycl" else "NYBBLE_CPU_ISA", build)
        chosen.cache_clear()
        yield torch.device("cpu")
    chosen.cache_clear()


@pytest.fixture(params=SYCL or ["reference", *CPU_BUILDS, *INTERPRETER, *GPU])
def device(request):
    """Force each backend in turn, and give the device for its tensors."""
    with running_on(request.param) as found:
        yield found


@pytest.fixture(params=SYCL or ["reference", *CPU_BUILDS, *GPU])
def fast_device(request):
    """Like `device`, for work that is too large for Triton's interpreter."""
    with running_on(request.param) as found:
        yield found


@pytest.fixture(params=SYCL[:1] or ["cpu", *GPU])
def layer_device(request):
    """The backends that users get by default, for what sits above the ops."""
    kind = {"gpu": "cuda", "sycl-cuda": "cuda", "sycl-xpu": "xpu"}.get(request.param)
    return torch.device(kind, 0) if kind else torch.device("cpu")


@pytest.fixture(params=[*INTERPRETER, *GPU])
def triton_device(request):
    with running_on(request.param) as found:
        yield found


@pytest.fixture
def target():
    """What the planners know of the GPU."""
    from nybble.backends.gpu.runtime.target import target_of

    return target_of(torch.device("cuda", 0))


@pytest.fixture(scope="session")
def bnb():
    import bitsandbytes

    assert bitsandbytes.__version__ == "0.50.2"
    return bitsandbytes
