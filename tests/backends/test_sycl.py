"""The SYCL backend: its runtime, and the seams of its kernels that shared cases do not reach."""

import json
import re
import shutil
import types
from unittest import mock

import pytest
import torch

import nybble
import nybble.functional as F
from nybble import ops
from nybble.backends.sycl import builds, library
from nybble.errors import BackendError
from nybble.formats.layouts import ORDERS
from nybble.functional.four_bit import packed_operand
from nybble.ops import selection

from support.numerics import (
    FLOATS,
    assert_same_bits,
    decode_4bit,
    on_reference,
    relative_error,
)
from support.processes import run_python
from support.products import assert_product

pytestmark = pytest.mark.sycl

START = """
import torch, nybble
from nybble.ops.selection import load_backend
device = torch.device(load_backend("sycl").device_types[0])
values = torch.randn(1 << 22, device=device)
def work():
    return nybble.functional.quantize_nf4(values)
work()
"""


def assert_like_reference(op, *args):
    results = [op(*args), on_reference(op, *args)]
    for pair in zip(
        *(item if isinstance(item, tuple) else [item] for item in results), strict=True
    ):
        assert_same_bits(*pair)


def test_every_op_has_a_kernel_of_its_own():
    kernels = selection.load_backend("sycl").kernels
    reference = selection.load_backend("reference").kernels
    assert set(kernels) == set(reference)
    shared = {name for name in kernels if kernels[name] is reference[name]}
    # The helpers for formats without kernels, and for the decoder.
    helpers = "dequantize matmul_dequantized add_and_norm gated rotate_and_store attend"
    helpers += " rms_norm rms_norm_backward gated_backward rotate cross_entropy"  # for training
    helpers += " grouped_linear"  # which loops over the plain product
    helpers += " joined_linear project"  # and so do these
    helpers += " recode_4bit fp8_linear fp8_linear_4bit store_and_attend rotate_backward"
    helpers += " route add_experts add_adapters adapter_gradients"
    assert shared == set(helpers.split())


def test_layers_run_on_it(layer_device):
    kernels = selection.load_backend("reference").kernels
    assert {selection.backend_for(name, layer_device.type) for name in kernels} == {"sycl"}


def test_the_doctor_finds_every_op_right():
    result = run_python("-m", "nybble", "doctor", "--json", TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr
    assert {statuses["sycl"] for statuses in json.loads(result.stdout)["ops"].values()} == {"ok"}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("blocksize", "offset"), [(32, 0), (128, 1), (512, 0), (4096, 0)])
def test_streams_over_several_work_groups(device, dtype, blocksize, offset):
    values = (torch.randn(70_003) * torch.rand(70_003)).to(device, dtype)[offset:]
    code, noise = F.create_dynamic_map().to(device), torch.rand(1031).to(device)
    assert_like_reference(ops.quantize_4bit, values, "nf4", blocksize)
    assert_like_reference(ops.quantize_blockwise, values, code, blocksize, None)
    assert_like_reference(ops.quantize_blockwise, values, code, blocksize, noise)
    assert_like_reference(ops.quantize_unscaled, values, code)
    for quantize, dequantize in [
        (F.quantize_fp4, F.dequantize_4bit),
        (F.quantize_blockwise, F.dequantize_blockwise),
    ]:
        assert_like_reference(dequantize, *quantize(values, blocksize=blocksize))


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize(
    ("rows", "columns"), [(5, 32), (7, 1056), (3, 5216), (16_390, 96), (8_200, 2080)]
)
def test_small_batches_however_the_inputs_are_split(device, batch, rows, columns):
    weight = (torch.randn(rows, columns) * (torch.rand(columns) + 0.3)).to(device)
    packed, state = F.quantize_nf4(weight, compress_statistics=batch == 1)
    x = torch.randn(batch, columns).to(device)
    result, decoded = nybble.matmul_4bit(x, packed, state), decode_4bit(packed, state)
    assert_product(result, x, decoded)
    assert relative_error(result, x.cpu().double() @ decoded.T) < 1e-6
    a, b = (F.int8_vectorwise_quant(item)[0] for item in (x, weight))
    assert_like_reference(ops.int8_matmul, a, b)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("batch", [16, 70])
def test_4bit_tiles(device, batch, transpose):
    packed, state = F.quantize_nf4(torch.randn(131, 197).to(device), compress_statistics=True)
    weight = decode_4bit(packed, state).T if transpose else decode_4bit(packed, state)
    x = torch.randn(batch, len(weight)).to(device, torch.float16)
    result = ops.matmul_4bit(x, *packed_operand(packed, state), None, transpose)
    assert_product(result, x, weight.T)


@pytest.mark.parametrize("threshold", [0.0, 2.5])
@pytest.mark.parametrize("shape", [(150, 77), (3, 9000), (5, 0)])
def test_the_int8_toolkit(device, shape, threshold):
    values = torch.randn(shape).to(device, torch.bfloat16)
    values[1] = 0
    assert_like_reference(ops.int8_absmax, values, threshold)
    stats = ops.int8_absmax(values, threshold)
    assert_like_reference(ops.int8_quantize_both_ways, values, *stats, threshold)
    args = torch.randint(-(2**31), 2**31, shape).int().to(device), *stats, values[0], torch.float32
    expected = on_reference(ops.int8_scale_product, *args)
    assert relative_error(ops.int8_scale_product(*args), expected) < 5e-7


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int64, torch.complex128])
def test_layouts_of_any_element_size(device, order, dtype):
    matrix = torch.randn(41, 300, dtype=torch.complex128)
    matrix = (matrix.conj() if dtype.is_complex else (matrix.real * 3).round().to(dtype)).to(device)
    buffer = ops.to_layout(matrix, order)
    assert torch.equal(buffer, on_reference(ops.to_layout, matrix, order))
    assert torch.equal(ops.from_layout(buffer, order, 41, 300), matrix)


@pytest.mark.parametrize(("count", "offset"), [(300, 0.1), (3 * 4096, 0.0), (515 * 4096, 1 / 512)])
def test_quantiles(device, count, offset):
    values = torch.randn(count).to(device, torch.bfloat16)
    expected = on_reference(ops.estimate_quantiles, values, offset)
    assert relative_error(ops.estimate_quantiles(values, offset), expected) < 1e-6


def test_nan_of_either_sign_sorts_last(device):
    values = torch.arange(256.0)
    values[3], values[200] = torch.nan, -values.new_tensor(torch.nan)
    quantiles = ops.estimate_quantiles(values.to(device), 0.0).cpu()
    assert torch.equal(quantiles[:254], values[~values.isnan()])
    assert quantiles[254:].isnan().all()


def test_no_addition_to_a_crowded_histogram_is_lost(device):
    source = torch.randint(-3, 5, (50_000,)).float().to(device)
    indices = [torch.randint(size, (50_000,)).to(device) for size in (2, 3)]
    assert_like_reference(ops.histogram_2d, source, *indices, 2, 3)


def test_running_out_of_memory_raises_pytorchs_own_error(layer_device):
    values, out = torch.randn(5000, device=layer_device), torch.empty(256, device=layer_device)
    failing = mock.patch.object(torch, "empty", side_effect=torch.OutOfMemoryError("no room"))
    with failing, pytest.raises(torch.OutOfMemoryError, match="no room"):
        ops.estimate_quantiles(values, 0.0, out=[out])
    assert ops.estimate_quantiles(values, 0.0)[0] == values[:4096].min()


def test_xpu_tensors_take_the_queue_of_pytorchs_current_stream(layer_device, monkeypatch):
    real, xpu = builds.library_on(layer_device), torch.device("xpu", 3)
    streams = {xpu: types.SimpleNamespace(sycl_queue=real.queue().address)}
    values = torch.arange(256, dtype=torch.uint8, device=layer_device)
    code, out = torch.rand(2, 256, device=layer_device)
    with monkeypatch.context() as patch:
        patch.setattr(torch.xpu, "current_stream", streams.get)
        patch.setattr(library, "_guard_process", lambda device: None)
        library.SyclLibrary(real.symbols._name, xpu).call(
            "dequantize_unscaled", values.data_ptr(), 256, code.data_ptr(), out.data_ptr()
        )
    assert torch.equal(out, code)


def test_a_gpu_that_the_runtime_does_not_know_is_named(monkeypatch):
    monkeypatch.setattr(library, "stream_finder", lambda _: lambda index: 0)
    monkeypatch.setattr(library, "_guard_process", lambda device: None)
    path = next(iter(builds.built_targets().values()))
    with pytest.raises(BackendError, match=r"cuda:99.*DPC\+\+ distribution with NVIDIA support"):
        library.SyclLibrary(path, torch.device("cuda", 99)).describe_device()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(BackendError, match="before a graph is captured on it"):
        library.SyclLibrary(path, torch.device("cuda", 99)).describe_device()


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"ONEAPI_DEVICE_SELECTOR": "hip:*"}, "BackendError: .*SYCL has no device for"),
        ({"NYBBLE_SYCL_TARGET": "amd"}, "NYBBLE_SYCL_TARGET must name a build .* got 'amd'"),
    ],
)
def test_a_wrong_environment_raises(environment, cause):
    result = run_python("-c", START, **environment)
    assert result.returncode == 1
    assert re.search(cause, result.stderr)


def test_another_runtime_is_reported_before_the_library_is_loaded(tmp_path):
    other = shutil.copy(next(iter(builds.built_targets().values())), tmp_path / "libsycl.so.99.0.0")
    script = f"""
import mmap, nybble
from nybble.ops.selection import try_backend
file = open({str(other)!r}, "rb")
mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
print(try_backend("sycl"), "libnybble_sycl" in open("/proc/self/maps").read())
"""
    output = run_python("-c", script).stdout
    assert re.fullmatch(
        rf"it was built for libsycl\.so\.\d+, but .* loaded {other};.* False\n", output
    )


@pytest.mark.parametrize(
    "ending",
    [
        "work(); raise SystemExit(7)",
        "import threading, time\n"
        # Only the kernel: PyTorch's own operators may abort in a daemon thread at exit.
        "packed, state = work(); kernel = load_backend('sycl').kernels['quantize_4bit']\n"
        "def forever():\n"
        "    while True: kernel(values, 'nf4', 64, packed, state.absmax)\n"
        "for _ in range(2): threading.Thread(target=forever, daemon=True).start()\n"
        "time.sleep(0.1); raise SystemExit(7)",
    ],
    ids=["at once", "beside busy threads"],
)
def test_a_process_may_exit_at_any_time(ending):
    result = run_python("-c", START + ending)
    assert result.returncode == 7, result.stderr


def test_a_forked_process_is_refused_and_exits():
    ending = """
import os
if os.fork() == 0:
    from nybble.backends.sycl.builds import library_for
    library_for(values).describe_device()
print(os.waitstatus_to_exitcode(os.wait()[1]), work()[0].numel())
"""
    result = run_python("-c", START + ending)
    assert result.stdout == f"1 {1 << 21}\n"
    assert "cannot run in a forked process" in result.stderr
