"""Checkpoints that GPTQModel, llm-compressor and torchao made (see support/other_tools.py)."""

import json
from pathlib import Path

import pytest
import torch

import nybble
from nybble.errors import ModelError
from nybble.formats.groups import Groups
from nybble.models.quantize.report import model_bytes
from nybble.models.readers.experts import stack_experts

from support import tiny_models
from support.grouped import random_weight
from support.numerics import assert_same_bits
from support.other_tools import digest
from support.published import PUBLISHED, copy_of, values_of

pytestmark = pytest.mark.usefixtures("one_thread")
LAYER = "model.layers.0.self_attn.o_proj"
STACK = "model.layers.0.mlp.experts.down_proj"


def loaded(folder, **options):
    return nybble.load_model(folder, device="cpu", **options).model


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_weights_have_the_bits_that_their_own_tool_reads(name, tmp_path, caplog):
    model = loaded(copy_of(name, tmp_path), dtype="auto")
    for layer, expected in json.loads((tmp_path / "digests.json").read_text()).items():
        assert digest(values_of(model, layer, getattr(torch, expected.split()[0]))) == expected
    assert model_bytes(model) < 1.1 * (tmp_path / "model.safetensors").stat().st_size
    rounds_inputs = "fp8" in name or name in ("ct-int8", "ct-nvfp4")
    assert ("also quantizes activations" in caplog.text) == rounds_inputs

    logits = model.float()(tiny_models.tokens()).logits
    nybble.models.dequantize_model(model, torch.float32)
    torch.testing.assert_close(logits, model(tiny_models.tokens()).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["gptq-4-reordered", "ct-int4-reordered"])
def test_the_fixtures_have_the_hard_cases(name, tmp_path):
    groups = Groups.of(loaded(copy_of(name, tmp_path)).get_submodule(LAYER).packed_weight())
    assert groups.order is not None
    assert name.startswith("ct") or groups.zero_points.min() == 0


@pytest.mark.parametrize("name", ["gptq-4-reordered", "mxfp4"])
def test_it_is_saved_packed_and_opens_again(name, tmp_path):
    model = loaded(copy_of(name, tmp_path / "theirs"))
    again = loaded(tiny_models.save(model, tmp_path / "ours"))
    assert model_bytes(again) == model_bytes(model)
    assert_same_bits(again(tiny_models.tokens()).logits, model(tiny_models.tokens()).logits)


def test_the_zero_biases_of_autogptq_are_dropped_but_no_others(tmp_path):
    zeros = copy_of("gptq-4-v2", tmp_path, lambda x: x.update({f"{LAYER}.bias": torch.zeros(64)}))
    assert loaded(zeros).get_submodule(LAYER).bias is None
    ones = copy_of("gptq-4-v2", tmp_path, lambda x: x.update({f"{LAYER}.bias": torch.ones(64)}))
    with pytest.raises(ModelError, match=f"no place for: {LAYER}.bias"):
        loaded(ones)


def test_the_fp8_scales_of_gptqmodel_divide(tmp_path):
    def invert(tensors):
        for key in [key for key in tensors if key.endswith("_scale")]:
            tensors[f"{key}_inv"] = 1 / tensors.pop(key).flatten()

    settings = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
    found = values_of(loaded(copy_of("fp8-rows", tmp_path / "a", invert, **settings)), LAYER)
    expected = values_of(loaded(copy_of("fp8-rows", tmp_path / "b")), LAYER)
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=0)


def _cut(tensor):
    return tensor[:-1]


def _spoiled(tensor):
    tensor.view(-1).view(torch.uint8)[:4] = 255
    return tensor


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        ("gptq-4-v2", f"{LAYER}.scales", _cut, r"has shape \(1, 64\), but its weight needs \(2,"),
        ("gptq-4-v2", f"{LAYER}.scales", _spoiled, "holds NaN"),
        ("gptq-4-v2", f"{LAYER}.qzeros", None, "lacks"),
        ("gptq-4-v2", f"{LAYER}.qweight", torch.Tensor.float, "must be torch.int32"),
        ("gptq-4-reordered", f"{LAYER}.g_idx", lambda x: x * 9, "does not give each group 32"),
        ("gptq-4-reordered", f"{LAYER}.g_idx", None, "lacks"),
        ("ct-int4-reordered", f"{LAYER}.weight_g_idx", None, "lacks"),
        ("awq", f"{LAYER}.qzeros", _cut, "has shape"),
        ("ct-int4", f"{LAYER}.weight_packed", _cut, "has shape"),
        ("ct-int4", f"{LAYER}.weight_scale", torch.t, "has shape"),
        ("ct-int4-zeros", f"{LAYER}.weight_zero_point", None, "lacks"),
        ("ct-nvfp4", f"{LAYER}.weight_global_scale", torch.zeros_like, "NaN or infinite"),
        ("ct-int8", f"{LAYER}.weight", torch.Tensor.half, "must be torch.int8"),
        ("fp8-blocks", f"{LAYER}.weight_scale_inv", _cut, "has shape"),
        ("fp8-rows", f"{LAYER}.weight", _spoiled, "holds NaN"),
        ("fp8-rows", f"{LAYER}.weight", lambda x: x.to(torch.float8_e5m2), "e5m2, but must be"),
        ("mxfp4", f"{STACK}_scales", _cut, "has shape"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, key, change, cause, tmp_path):
    def edit(tensors):
        tensor = tensors.pop(key)
        tensors |= {key: change(tensor)} if change else {}

    with pytest.raises(ModelError, match=cause) as raised:
        loaded(copy_of(name, tmp_path, edit))
    assert key in str(raised.value)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gptq-4-v2", {"bits": 3}, "its bits is 3, and nybble reads only 4 or 8"),
        ("gptq-4-v2", {"bits": 8}, r"_proj.scales has shape"),
        ("gptq-4-v2", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq-4-v2", {"dynamic": {".*o_proj": {"bits": 2}}}, "o_proj.qweight: its bits is 2"),
        ("gptq-4-v2", {"quant_method": "hqq"}, "by 'hqq', whose format nybble does not read"),
        ("gptq-4-v2", {"dynamic": [1]}, "quantization_config is malformed"),
        ("awq", {"version": "GEMV"}, "its version is 'gemv'"),
        ("ct-int4", {"format": "marlin-24"}, "its format is 'marlin-24'"),
        ("ct-int4", {"config_groups": [1]}, "quantization_config is malformed"),
        (
            "ct-int4",
            {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
            "rotates activations",
        ),
    ],
)
def test_a_variant_that_is_not_read_is_named(name, settings, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        loaded(copy_of(name, tmp_path, **settings))


def take_settings(folder):
    config = json.loads((path := Path(folder, "config.json")).read_text())
    settings = config.pop("quantization_config")
    path.write_text(json.dumps(config))
    return settings


def test_codes_without_their_settings(tmp_path):
    take_settings(copy_of("gptq-4-v2", tmp_path))
    with pytest.raises(ModelError, match=r"its config\.json does not say how"):
        loaded(tmp_path)


@pytest.mark.parametrize("stem", ["model", "gptq_model-4bit-32g", "my-own-name"])
def test_an_old_folder_of_autogptq(stem, tmp_path):
    expected = values_of(loaded(copy_of("gptq-4-reordered", tmp_path)), LAYER)
    take_settings(tmp_path)
    settings = {"bits": 4, "group_size": 32, "damp_percent": 0.01, "desc_act": True, "sym": False}
    settings["model_file_base_name"] = stem if "own" in stem else None
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    (tmp_path / "model.safetensors").rename(tmp_path / f"{stem}.safetensors")
    assert_same_bits(values_of(loaded(tmp_path), LAYER), expected)
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings)[:20])
    with pytest.raises(ModelError, match=r"quantize_config\.json is damaged"):
        loaded(tmp_path)


def test_an_old_folder_of_autoawq(tmp_path):
    expected = values_of(loaded(copy_of("awq", tmp_path)), LAYER)
    size = take_settings(tmp_path)["group_size"]
    settings = {"zero_point": True, "q_group_size": size, "w_bit": 4, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(settings))
    assert_same_bits(values_of(loaded(tmp_path), LAYER), expected)


@pytest.mark.parametrize("text", ['{"bits": 4, "group_size": 32}', ""])
def test_settings_that_are_left_over_beside_floats_are_ignored(text, tmp_path):
    nybble.models.dequantize_model(model := loaded(copy_of("awq", tmp_path / "a")), torch.float32)
    tiny_models.save(model, tmp_path)
    expected = loaded(tmp_path).get_submodule(LAYER).state_dict()
    (tmp_path / "quantize_config.json").write_text(text)
    torch.testing.assert_close(loaded(tmp_path).get_submodule(LAYER).state_dict(), expected)


def test_a_short_file_and_a_model_of_another_size(tmp_path):
    config = json.loads((tmp_path / copy_of("awq", tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 96}))
    with pytest.raises(ModelError, match=r"down_proj.weight has shape \(64, 64\) in the check"):
        loaded(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ModelError, match=r"model\.safetensors is cut short"):
        loaded(tmp_path)


def test_experts_are_stacked_with_their_own_orders_and_zero_points():
    def parts():
        for expert in range(3):
            gate, values = random_weight("gptq-reordered", 8, 64)
            up = gate._replace(tensors=(~gate.codes, *gate.tensors[1:]))
            yield from (
                (f"m.experts.{expert}.{x}.weight", y) for x, y in (("w3", up), ("w1", gate))
            )
            expected.append(torch.cat([values, up.format.decode(up, torch.float32)]))

    expected = []
    stack_experts(stacks := dict(weights := dict(parts())))
    ((name, stack),) = stacks.items()
    assert name == "m.experts.gate_up_proj"
    assert_same_bits(nybble.ops.dequantize(stack, torch.float32), torch.stack(expected))
    rows = stack.format.decode_rows(
        stack._replace(shape=(48, 64)), torch.tensor([40, 3]), torch.float
    )
    assert_same_bits(rows, torch.stack([expected[2][8], expected[0][3]]))

    key = "m.experts.1.w3.weight"
    for other, cause in (("gptq-reordered", "different activation orders"), ("q4_1", "differ in")):
        with pytest.raises(ValueError, match=cause):
            stack_experts(weights | {key: random_weight(other, 8, 64)[0]})
    del weights[key]
    with pytest.raises(ValueError, match="lacks a quantized weight of expert 1"):
        stack_experts(weights)
