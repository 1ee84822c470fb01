"""Packed experts in transformers' models, held against the same models in float."""

import copy
import pickle

import peft
import pytest
import safetensors.torch
import torch

import nybble
from nybble.cli import main
from nybble.models.experts.stack import Stack, stacks_of
from nybble.models.quantize.dequantize import dequantize_model
from nybble.models.quantize.selection import Target
from nybble.nn.experts import QuantizedExperts

from support import tiny_models
from support.families import MIXTURES, model_of
from support.formats import DISTINCT
from support.numerics import assert_same_bits, relative_error

pytestmark = pytest.mark.usefixtures("one_thread")
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def packed(family, device="cpu", quant="nf4", **options):
    """Return a model with only its experts packed, and a float one with their decoded values."""
    model = model_of(family, device)
    original, skip = copy.deepcopy(model), [x for x, _ in model.named_modules() if "_proj" in x]
    options = {"method": "absmax", "threshold": 0.0} | options
    nybble.quantize_model(model, quant, experts=True, skip=skip, **options)
    for name, module in model.named_modules():
        for attribute in stacks_of(module):
            floats, values = (
                getattr(original.get_submodule(name), attribute),
                getattr(module, attribute),
            )
            assert relative_error(values.materialize(), floats) < 0.5
            floats.data = values.materialize()
    return model, original


@pytest.fixture
def no_dense_copy(monkeypatch):
    def forbid():
        monkeypatch.setattr(QuantizedExperts, "materialize", None)
        monkeypatch.setattr(Stack, "values", None)

    return forbid


@pytest.mark.parametrize("family", MIXTURES)
def test_logits_and_gradients(layer_device, family, no_dense_copy):
    (model, dense), tokens = packed(family, layer_device), tiny_models.tokens(layer_device)
    no_dense_copy()
    ours, theirs = (item(tokens, labels=tokens) for item in (model, dense))
    assert relative_error(ours.logits, theirs.logits) < 2e-4
    (ours.loss + theirs.loss).backward()
    learned = {name: x for name, x in model.named_parameters() if x.requires_grad}
    assert any("gate.weight" in name or "router" in name for name in learned)
    for name, parameter in learned.items():
        assert relative_error(parameter.grad, dense.get_parameter(name).grad) < 1e-3, name


@pytest.mark.parametrize("quant", DISTINCT)
def test_every_format_saves_loads_and_is_undone(quant, tmp_path):
    (model, dense), tokens = packed("gpt_oss", quant=quant), tiny_models.tokens()
    logits, expected = model(tokens).logits, dense(tokens).logits
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03
    loaded = nybble.load_model(tiny_models.save(model, tmp_path), device="cpu").model
    for twin in loaded, pickle.loads(pickle.dumps(model)):
        assert_same_bits(twin(tokens).logits, logits)
    dequantize_model(model, torch.float32)
    assert_same_bits(model(tokens).logits, expected)


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_a_stack_that_was_stored_the_other_way_round_loads(quant, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(Target, "is_transposed", False)
        (old, dense), tokens = packed("gpt_oss", quant=quant), tiny_models.tokens()
    assert not [key for key in old.state_dict() if key.endswith("transposed")]
    expected, new = dense(tokens).logits, packed("gpt_oss", quant=quant)[0]
    new.load_state_dict(old.state_dict())
    for model in new, nybble.load_model(tiny_models.save(old, tmp_path), device="cpu").model:
        assert relative_error(model(tokens).logits, expected) < 2e-4
    fresh = packed("gpt_oss", quant=quant)[0]
    fresh.load_state_dict(dense.state_dict())
    for name in ("gate_up_proj", "down_proj"):
        pair = [getattr(item.model.layers[0].mlp.experts, name)[1] + 0 for item in (fresh, dense)]
        assert relative_error(*pair) < 0.12


def test_a_block_compiles_to_one_graph(layer_device):
    block = packed("mixtral", layer_device)[0].model.layers[0].mlp
    x = torch.randn(1, 5, 64, device=layer_device, requires_grad=True)
    outs = [run(x) for run in (block, torch.compile(block, fullgraph=True, backend="aot_eager"))]
    assert relative_error(*outs) < 1e-5
    assert relative_error(*(torch.autograd.grad(out.sum(), x)[0] for out in outs)) < 1e-5


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"target_parameters": STACKS, "r": 3, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_lora_is_that_of_the_float_model(layer_device, family, no_dense_copy, tmp_path):
    model, dense = packed(family, layer_device)
    model.requires_grad_(False)  # as peft will: a frozen bias is added within the kernel
    untuned = model(tokens := tiny_models.tokens(layer_device)).logits
    no_dense_copy()
    model, dense = adapted(model), adapted(dense)
    for batch in tokens[:1, :2], tokens:  # few rows take another way
        ours, theirs = (item(batch, labels=batch) for item in (model, dense))
        assert relative_error(ours.logits, theirs.logits) < 2e-4
        (ours.loss + theirs.loss).backward()
    learned = {name: x for name, x in model.named_parameters() if x.requires_grad}
    assert learned.keys() == {name for name, x in dense.named_parameters() if x.requires_grad}
    for name, parameter in learned.items():
        assert relative_error(parameter.grad, dense.get_parameter(name).grad) < 1e-3, name
    with model.disable_adapter():
        assert_same_bits(model(tokens).logits, untuned)
    assert relative_error(ours.logits, untuned) > 0.05

    for name, item in ("ours", model), ("theirs", dense):
        item.save_pretrained(tmp_path / name)
    files = map(safetensors.torch.load_file, tmp_path.glob("*/adapter_model.safetensors"))
    torch.testing.assert_close(*files, rtol=0, atol=0)


def test_lora_learns_with_checkpointing_under_autocast(layer_device):
    model, tokens = packed("mixtral", layer_device)[0], tiny_models.tokens(layer_device)
    tiny_models.checkpointed(model)
    model = adapted(model, init_lora_weights=True, lora_alpha=12).train()
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(6):
        with torch.autocast(layer_device.type, torch.bfloat16):
            losses.append(model(tokens, labels=tokens, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]


def test_pefts_own_merge_rounds_again_and_says_so():
    model, dense = (adapted(item, lora_alpha=24) for item in packed("gpt_oss"))
    before = dense.get_base_model().model.layers[0].mlp.experts.get_base_layer().down_proj.clone()
    with pytest.warns(UserWarning, match="nybble.merge_lora keeps it"):
        merged = model.merge_and_unload()
    ours, exact = (
        x.model.layers[0].mlp.experts.down_proj for x in (merged, dense.merge_and_unload())
    )
    assert relative_error(ours.materialize(), exact) < 0.11 < 0.3 < relative_error(before, exact)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("base", [0, 1], ids=["packed", "float"])
def test_our_merge_keeps_a_lora_on_the_experts(family, base, tmp_path):
    model, tokens = packed(family)[base], tiny_models.tokens()
    untuned = model(tokens).logits
    tiny_models.save(model, tmp_path / "base")
    model = adapted(model)
    model.save_pretrained(tmp_path / "adapter")
    expected = model(tokens).logits
    assert relative_error(untuned, expected) > 0.05
    folders = [str(tmp_path / name) for name in ("base", "adapter", "merged")]
    assert main(["merge", *folders, "--dtype", "float32", "--device", "cpu"]) == 0
    merged = nybble.merge_lora(model, dtype=torch.float32)[0]
    for item in merged, nybble.load_model(folders[2], None, "cpu").model:
        assert relative_error(item(tokens).logits, expected) < 2e-4


def divergence(model, dense, tokens):
    ours, exact = (item(tokens).logits.detach().log_softmax(-1) for item in (model, dense))
    return float((exact.exp() * (exact - ours)).sum(-1).mean())


@pytest.mark.parametrize(
    ("family", "quant"), [("mixtral", "nf4"), ("gpt_oss", "nf4"), ("olmoe", "int4")]
)
def test_calibration_lowers_the_error(layer_device, family, quant):
    dense = model_of(family, layer_device, initializer_range=0.1)
    # As in trained models, the inputs lie near a few directions.
    table = dense.get_input_embeddings().weight.data
    table.copy_(table[:, :6] @ torch.randn(6, 64, device=layer_device) * 10)
    calibration, tokens = torch.randint(96, (2, 8, 64), device=layer_device)
    errors = {}
    for method in ("absmax", "search", "gptq"):
        model, samples = copy.deepcopy(dense), None if method == "absmax" else calibration
        options = {"method": method, "calibration": samples, "skip": "self_attn"}
        report = nybble.quantize_model(model, quant, experts=True, **options)
        assert "did not reach" not in str(report)
        errors[method] = divergence(model, dense, tokens)
    assert errors["gptq"] < 0.5 * errors["absmax"]
    assert errors["search"] < errors["absmax"]


def test_experts_that_calibration_never_chooses_are_fitted_too():
    dense = model_of("gpt_oss")
    dense.model.layers[0].mlp.router.bias.data[4] = -1e3
    model = copy.deepcopy(dense)
    report = nybble.quantize_model(model, experts=True, calibration=torch.randint(96, (4, 32)))
    assert "12 experts were rarely chosen" in str(report)
    for name in ("gate_up_proj", "down_proj"):
        pair = [getattr(item.model.layers[0].mlp.experts, name)[4] + 0 for item in (model, dense)]
        assert relative_error(*pair) < 0.2
