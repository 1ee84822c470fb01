"""Choosing a backend, and working with PyTorch's tracers."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import nybble
import nybble.functional as F
from nybble.backends import Backend
from nybble.diagnostics.probes import probes
from nybble.errors import BackendError, BackendMissing
from nybble.ops import OPS, selection

from support.numerics import assert_same_bits, relative_error
from support.processes import run_python


def test_the_default_is_the_fastest_and_use_backend_nests():
    assert selection.backend_for("matmul_4bit", "cpu") == "cpu"
    assert selection.backend_for("matmul_4bit", "cuda") == "triton"
    assert selection.backend_for("matmul_4bit", "hpu") == "reference"
    with nybble.use_backend("reference"):
        with pytest.raises(KeyError), nybble.use_backend("cpu"):
            raise KeyError(selection.backend_for("matmul_4bit", "cpu"))
        assert selection.backend_for("matmul_4bit", "cpu") == "reference"
    assert selection.backend_for("matmul_4bit", "cpu") == "cpu"


@pytest.mark.parametrize(
    ("sycl", "chosen", "warning"),
    [
        (Backend("", ("xpu",), {"op": print}), "sycl", None),
        (BackendMissing("not built"), "triton", "in place of the sycl backend: not built"),
        (BackendError("broken"), "triton", "triton backend in place of the sycl backend: broken"),
    ],
)
def test_intel_gpus_take_sycl_and_otherwise_triton(monkeypatch, recwarn, sycl, chosen, warning):
    backends = {"sycl": sycl, "triton": Backend("", ("xpu",), {"op": print})}
    monkeypatch.setattr(selection, "try_backend", backends.get)
    assert selection._fastest("op", "xpu") == chosen
    assert [warning in str(item.message) for item in recwarn] == ([True] if warning else [])


@pytest.mark.parametrize(("is_intels", "chosen"), [(True, "triton"), (False, "reference")])
def test_without_sycl_an_intel_gpu_is_told_once_how_to_get_it(tmp_path, is_intels, chosen):
    if is_intels:
        (tmp_path / "intel").mkdir()
    script = f"""
import triton.backends
triton.backends.__path__.append({str(tmp_path)!r})
from nybble.backends.sycl import builds
from nybble.ops.selection import backend_for
builds.built_targets = dict
print(*{{backend_for(kernel, "xpu") for kernel in ("matmul_4bit", "optimizer_step")}})
"""
    result = run_python("-c", script, TRITON_INTERPRET=None)
    assert result.stdout == f"{chosen}\n", result.stderr
    assert result.stderr.count("make sycl-wheel") == 1


def test_a_forced_backend_never_falls_back():
    with pytest.raises(BackendError, match="unknown backend 'cuda'"), nybble.use_backend("cuda"):
        pass
    with nybble.use_backend("cpu"):
        with pytest.raises(BackendError, match="cannot run cuda tensors"):
            selection.choose("matmul_4bit", "cuda")
        with pytest.raises(BackendError, match="has no future_op"):
            selection.choose("future_op", "cpu")


def test_the_environment_forces_a_backend():
    script = "import torch, nybble; nybble.functional.quantize_nf4(torch.ones(64))"
    result = run_python("-c", script, NYBBLE_BACKEND="triton", TRITON_INTERPRET=None)
    assert "the triton backend was forced, but cannot run cpu tensors" in result.stderr


def test_importing_starts_nothing():
    script = """
import sys, torch, nybble
from nybble.ops.selection import try_backend
print({"triton", "transformers", "bitsandbytes", "torch._dynamo"} & set(sys.modules))
print(torch.cuda.is_initialized(), try_backend.cache_info().currsize)
"""
    assert run_python("-c", script).stdout == "set()\nFalse 0\n"


def test_every_op_has_a_probe_and_passes_opcheck():
    cases = list(probes())
    assert {op.name for op, _, _ in cases} == set(OPS)
    by_kernel = {op.kernel_name(*args): (op, args) for op, args, _ in cases}
    assert set(by_kernel) == set(selection.load_backend("reference").kernels)
    for op, args in by_kernel.values():
        torch.library.opcheck(op.torch_op, op.flatten(args))


def test_layers_compile_to_one_graph(layer_device):
    model = torch.nn.Sequential(
        nybble.nn.EmbeddingNF4(50, 64),
        nybble.nn.LinearNF4(64, 96),
        torch.nn.ReLU(),
        nybble.nn.LinearFP4(96, 32, compress_statistics=False, quant_storage=torch.bfloat16),
    ).to(layer_device)
    compiled = torch.compile(model, fullgraph=True)
    for batch in (3, 20):
        indices = torch.randint(50, (batch,), device=layer_device)
        results = [run(indices) for run in (compiled, model)]
        gradients = [torch.autograd.grad(out.square().sum(), model[1].bias)[0] for out in results]
        assert relative_error(*results) < 1e-6
        assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("trainable", [False, True])
def test_int8_layers_compile_to_one_graph(layer_device, trainable):
    layer = nybble.nn.Linear8bitLt(64, 96, has_fp16_weights=trainable, threshold=6.0)
    model = torch.nn.Sequential(nybble.nn.Embedding8bit(50, 64), layer).to(layer_device)
    model[0].weight.SCB *= 3  # some entries become outliers
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    indices = torch.randint(50, (20,), device=layer_device)
    results = [run(indices) for run in (torch.compile(model, fullgraph=True), model)]
    gradients = [torch.autograd.grad(out.square().sum(), learned) for out in results]
    assert len(learned) == 1 + trainable
    for pair in (results, *zip(*gradients, strict=True)):
        assert relative_error(*pair) < 1e-3  # a last bit of the input may change a code


def test_functions_compile_to_one_graph():
    def round_trips(values):
        packed, state = F.quantize_nf4(values, compress_statistics=True)
        return F.dequantize_blockwise(*F.quantize_blockwise(F.dequantize_4bit(packed, state)))

    values = torch.randn(40, 64)
    compiled = torch.compile(round_trips, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(values), round_trips(values))


def test_tracers_see_the_ops():
    packed, state = F.quantize_nf4(torch.randn(16, 64))
    traced = make_fx(lambda x: nybble.matmul_4bit(x, packed, state))(torch.zeros(2, 64))
    x = torch.randn(2, 64)
    assert_same_bits(traced(x), nybble.matmul_4bit(x, packed, state))
    with FakeTensorMode():
        fake = F.dequantize_4bit(*F.quantize_nf4(torch.empty(16, 64), compress_statistics=True))
    assert fake.shape == (16, 64)
