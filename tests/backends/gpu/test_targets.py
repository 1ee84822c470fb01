"""Choosing kernels for a GPU: by its properties, by `nybble tune`, and where it has none."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import nybble
from nybble import ops
from nybble.backends import nvidia
from nybble.backends.gpu.four_bit import product, tiles
from nybble.backends.gpu.runtime import choices, fallback
from nybble.backends.gpu.runtime import target as targets
from nybble.cli import main
from nybble.diagnostics import tuning
from nybble.errors import BackendError
from nybble.formats.weights import NF4
from nybble.ops.plans import forget_plans

from support.products import assert_product

GPU = torch.device("cuda", 0)
# Capability, multiprocessors, the clocks of the cores and of the memory in MHz, and its bus.
CARDS = {
    "Tesla T4": (75, 40, 1590, 5001, 256),
    "NVIDIA GeForce RTX 3090": (86, 82, 1695, 9751, 384),
    "NVIDIA A100": (80, 108, 1410, 1215, 5120),
    "Quadro P6000": (61, 30, 1645, 4513, 384),
}


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Gives the function that makes `GPU` seem to be one of the cards."""

    def forget():
        for cached in (nvidia.capability, choices._stored, fallback._warn_of_age):
            cached.cache_clear()

    def insert(name):
        number, count, clock, memory, bus = CARDS[name]
        gpu = SimpleNamespace(name=name, multi_processor_count=count, memory_bus_width=bus)
        gpu.clock_rate, gpu.memory_clock_rate = 1000 * clock, 1000 * memory
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(number, 10))
        forget()
        with mock.patch.object(targets, "INTERPRETED", False):
            return targets._query_target(GPU)

    monkeypatch.delenv("NYBBLE_GPU_ARCH", raising=False)
    monkeypatch.setenv("NYBBLE_CACHE", str(tmp_path))
    yield insert
    forget()


@pytest.mark.parametrize(
    ("name", "balance", "ways"),
    [
        ("Tesla T4", 203, ["CUDA", *["CUDA for batches"] * 2]),
        ("NVIDIA GeForce RTX 3090", 76, ["CUDA", "CUDA for batches", "dequantize"]),
        ("NVIDIA A100", 200, ["CUDA", *["CUDA for batches"] * 2]),
    ],
)
def test_the_crossover_follows_arithmetic_and_bandwidth(card, name, balance, ways):
    target = card(name)
    assert target.balance == balance
    found = [
        tiles.preferred(target, torch.float16, batch, 14336, 4096)[0] for batch in (1, 64, 256)
    ]
    assert found == ways


def test_a_gpu_stands_in_only_for_older_ones(card, monkeypatch):
    monkeypatch.setenv("NYBBLE_GPU_ARCH", "sm_75")
    target = card("NVIDIA A100")
    assert (target.capability, target.shared_bytes, target.is_stand_in) == (75, 65536, True)
    for name in ("sm_86", "turing"):
        monkeypatch.setenv("NYBBLE_GPU_ARCH", name)
        with pytest.raises(BackendError, match=r"this sm_80 GPU can run sm_75$"):
            card("NVIDIA A100")


def test_a_gpu_that_is_too_old_is_named_once_and_computes_in_pytorch(triton_device, recwarn):
    fallback._warn_of_age.cache_clear()
    values, x = torch.randn(2, 8, 64).to(triton_device)
    with mock.patch.object(nvidia, "capability", return_value=61):
        weight = NF4().quantize(values)
        assert_product(ops.linear(x, weight, None, True), x, ops.dequantize(weight, x.dtype))
        assert str(ops.linear.plan(x, weight, None, True)) == "matmul_4bit in PyTorch"
    assert ["need sm_75 (Turing) or later" in str(item.message) for item in recwarn] == [True]


@pytest.mark.parametrize(("lacks", "cure"), [("gcc", "install gcc"), ("headers", "python3-dev")])
def test_a_missing_toolchain_is_named_with_its_cure(lacks, cure, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    fallback.check_toolchain()
    if lacks == "gcc":
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CC", raising=False)
    else:
        monkeypatch.setattr(fallback.sysconfig, "get_config_var", lambda _: str(tmp_path))
    with pytest.raises(BackendError, match=cure):
        fallback.check_toolchain()


def test_stored_choices_come_first_on_their_own_card(card):
    def first_way(batch, dtype=torch.float16):
        with mock.patch.object(product, "target_of", return_value=target):
            return product.ways_for(GPU, dtype, batch, 14336, 4096)[0]

    target = card("NVIDIA A100")
    choices.store(GPU, {choices.key_of("4-bit", 16, 14336, 4096): "dequantize"})
    assert [first_way(batch) for batch in (8, 9, 16)] == ["CUDA", *["dequantize"] * 2]
    assert first_way(16, torch.float32) == "CUDA"
    target = card("Tesla T4")
    assert first_way(16) == "CUDA"


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda held: json.dumps(held)[:40].encode(), "is damaged"),
        (lambda held: b"\xff\x00\xfe", "is damaged"),
        (lambda held: json.dumps([held]).encode(), "is damaged"),
        (lambda held: json.dumps(held | {"choices": {"a": []}}).encode(), "is damaged"),
        (lambda held: json.dumps(held | {"versions": {}}).encode(), "other versions"),
    ],
)
def test_a_damaged_or_stale_file_is_ignored_with_one_warning(card, change, fault):
    card("Tesla T4")
    path = choices.store(GPU, {choices.key_of("int8", 1, 64, 64): "cuBLAS"})
    path.write_bytes(change(json.loads(path.read_text())))
    with pytest.warns(RuntimeWarning, match=f"{fault}.*run `nybble tune` again"):
        assert choices.chosen(GPU, torch.float16, "int8", 1, 64, 64) is None
    assert choices.chosen(GPU, torch.float16, "int8", 1, 64, 64) is None


@pytest.mark.parametrize("is_broken", [False, True])
def test_tuning_takes_the_fastest_kernel_that_is_right(triton_device, is_broken, monkeypatch):
    def timer(call):
        return 1.0 if "dense product" in str(ops.linear.plan(*call.args)) else 2.0

    if is_broken:
        monkeypatch.setattr(
            product.dequantized, "linear", lambda x, matrix: x @ matrix.T.roll(1, 0)
        )
    first = next(tuning.findings(triton_device, [(32, 256)], [8], timer))
    assert first.key == "4-bit, small weight, batch 8"
    assert first[1:] == (
        (2.0, None, 2.0, ["dequantize"]) if is_broken else (2.0, "dequantize", 1.0, [])
    )


def test_tuning_needs_a_gpu(capsys):
    assert main(["tune", "--gpu", "99"]) == 1
    assert "there is no GPU 99 to tune" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_saves_choices_that_layers_then_follow(monkeypatch, tmp_path):
    monkeypatch.setenv("NYBBLE_CACHE", str(tmp_path))
    finding = tuning.Finding("4-bit, small weight, batch 8", 2.0, "dequantize", 1.0, [])
    monkeypatch.setattr(tuning, "findings", lambda _: [finding])
    assert main(["tune"]) == 0
    layer, x = nybble.nn.LinearNF4(256, 64).cuda(), torch.ones(1, 256).cuda().half()
    assert "dense product" in str(ops.linear.plan(x, layer.packed_weight(), None, True))
    choices._stored.cache_clear()
    forget_plans()
