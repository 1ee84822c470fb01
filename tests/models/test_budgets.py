"""Quantizing to a size, distilling, and going on after an interruption."""

import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import nybble
from nybble import ops
from nybble.cli import main
from nybble.models.calibrate import distillation
from nybble.models.calibrate.batches import ModelInput
from nybble.models.calibrate.gptq import InputStatistics
from nybble.models.calibrate.sensitivity import sensitivities
from nybble.models.evaluate.evaluation import evaluate
from nybble.models.quantize import methods
from nybble.models.quantize.budget import Budget
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.selection import Target, select_weights
from nybble.models.quantize.weights import Weights

from support import tiny_models
from support.layers import assert_same_state


def lively(model):
    """A model whose predictions depend on its blocks."""
    with torch.no_grad():
        for parameter in tiny_models.trained_looking(model).parameters():
            parameter.mul_(4 if parameter.dim() > 1 else 1)
    return model


def divergence(model, reference):
    tokens = torch.randint(96, (8, 1, 64), generator=torch.Generator().manual_seed(1))
    return evaluate(model, list(tokens), reference, layers=False).kl


def quantized(dense, *arguments, **options):
    model, tokens = copy.deepcopy(dense), torch.randint(96, (16, 32))
    return model, nybble.quantize_model(model, *arguments, calibration=tokens, **options)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"num_hidden_layers": 1, "vocab_size": 4096}
    model = tiny_models.llama(**sizes, tie_word_embeddings=True)
    tiny_models.save(lively(model).bfloat16(), "model")
    Path("text").write_text(tiny_models.text(300))


def command(out, *options):
    return main(["quantize", "model", out, "--device", "cpu", "--calibration", "text", *options])


def test_a_size_is_met_and_the_smallest_is_named(here, capsys):
    assert command("out", "--bits", "2") == 1
    least = re.search(r"smallest size is (.*), or (.*) bits", capsys.readouterr().err)
    assert not Path("out").exists()
    limit = float(least[1].removesuffix(" kB")) * 1000
    for out, size, options in (("least", limit, least[1]), ("more", 153600, "150KiB")):
        assert command(out, "--size", options) == 0
        assert 0.98 * size <= Path(out, "model.safetensors").stat().st_size <= size
    assert "8 in trellis2" in capsys.readouterr().out
    dense, small, large = (
        nybble.load_model(x, None, "cpu").model for x in ("model", "least", "more")
    )
    assert divergence(large, dense) < divergence(small, dense) / 2


def test_small_weights_give_up_bits_for_a_large_one():
    model, recipe = tiny_models.llama(vocab_size=8192, tie_word_embeddings=True), Recipe(bits=6.5)
    groups = select_weights(model, None, recipe).groups()
    costs = [group[0].weight.numel() * 1.0 for group in groups]
    chosen, note = Budget(model, groups, recipe).spend(costs)
    assert max(chosen, key=lambda group: group[0].weight.numel())[0].quant == "trellis6"
    assert 0.98 * 6.5 <= float(note.split()[0]) <= 6.5


def test_a_merge_takes_a_size_is_distilled_and_goes_on(here, capsys, monkeypatch):
    import peft

    base = nybble.load_model("model", None, "cpu").model
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(base, config)).save_pretrained("adapter")
    options = "--size 230kB --method distill --distill-tokens 200 --calibration text --device cpu"
    with monkeypatch.context() as patch:
        patch.setattr(distillation.Distillation, "run", mock.Mock(side_effect=KeyboardInterrupt))
        assert main(["merge", "model", "adapter", "out", *options.split()]) != 0
    assert main(["merge", "model", "adapter", "out", *options.split()]) == 0
    assert "went on from an interrupted run" in capsys.readouterr().out
    assert Path("out/model.safetensors").stat().st_size <= 230_000
    plain, merged = (nybble.load_model(name, None, "cpu").model for name in ("model", "out"))
    assert divergence(merged, tuned) < divergence(plain, tuned) / 4


def test_bits_go_where_they_count(layer_device):
    dense = lively(tiny_models.llama(num_hidden_layers=1, intermediate_size=64))
    dense.model.layers[0].self_attn.o_proj.weight.data /= 100
    mixed, report = quantized(dense.to(layer_device), bits=4.9)
    even, even_report = quantized(dense, "trellis3", embeddings=True, head=True)
    block = mixed.model.layers[0]
    assert block.self_attn.q_proj.packed_weight().format.name == "trellis2"
    assert (
        max(x.packed_weight().format.bits for x in (mixed.model.embed_tokens, block.mlp.up_proj))
        > 3
    )
    assert report.bytes_after < 1.1 * even_report.bytes_after
    assert divergence(mixed, dense) < 0.5 * divergence(even, dense)


@pytest.mark.parametrize("make", [tiny_models.gpt2, tiny_models.llama])
def test_sensitivity_foretells_the_divergence_that_noise_causes(make):
    dense, tokens = make(), torch.randint(96, (32, 32))
    groups = select_weights(dense, None, Recipe(bits=4)).groups()[1:6]
    parts = [ModelInput((rows,), {}) for rows in tokens.split(4)]
    costs, found = sensitivities(dense, groups, Weights(), parts, lambda _: None), []
    for target, *_ in groups:
        noisy = copy.deepcopy(dense)
        weight = dict(zip(dense.parameters(), noisy.parameters(), strict=True))[target.weight].data
        weight += torch.randn_like(weight) * weight.std() / 3
        found.append(divergence(noisy, dense))
    ratios = torch.tensor(costs) / torch.tensor(found)
    assert ratios.max() < 3 * ratios.min()
    assert max(found) > 5 * min(found)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny_models.gpt2, {"quant": "nf4"}),
        (lambda: tiny_models.llama(tie_word_embeddings=True), {"quant": "trellis3", "head": True}),
        (tiny_models.experts, {"quant": "int4", "experts": True, "blocksize": 32}),
    ],
)
def test_distilling_is_nearer_to_the_float_model_than_gptq(layer_device, make, options):
    dense = lively(make()).to(layer_device)
    model, report = quantized(dense, method="distill", distill_tokens=1500, **options)
    before, after = map(float, re.search(r"KL from (\S+) to (\S+)", str(report)).groups())
    assert after < before or make is tiny_models.experts  # whose routing is noise to tuning
    assert divergence(model, dense) < 0.95 * divergence(quantized(dense, **options)[0], dense)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("quant", ["nf4", "int8", "int4", "trellis2"])
def test_rows_make_up_for_each_other(layer_device, quant):
    values, x = torch.randn(64, 128).to(layer_device), torch.randn(300, 128).to(layer_device)
    gradients, recipe = torch.randn(6, 64).to(layer_device), Recipe(quant)
    arguments = Target("it", None, "weight", "linear", quant), recipe
    inputs, errors = InputStatistics(x, is_rotated=recipe.format().is_rotated), []
    for outputs in (None, gradients.T @ gradients):
        weight = methods.by_gptq(values, *arguments, inputs, values, outputs)
        assert weight.format == recipe.format()
        errors.append((gradients @ (ops.dequantize(weight, torch.float32) - values) @ x.T).norm())
    assert errors[1] < 0.65 * errors[0]


@pytest.mark.parametrize(
    ("owner", "name"), [(InputStatistics, "__init__"), (distillation.Distillation, "_divergence")]
)
def test_an_interrupted_run_goes_on_to_the_same_result(here, capsys, monkeypatch, owner, name):
    options, real, calls = (
        ["--method", "distill", "--distill-tokens", "700"],
        getattr(owner, name),
        [],
    )

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    monkeypatch.setattr(distillation, "_SECONDS_BETWEEN_SAVES", 0)
    stop = None
    assert command("whole", *options) == 0
    needed, stop = len(calls), len(calls) + 4
    assert command("out", *options) != 0
    assert not Path("out").exists()
    assert command("out", *options) == 0
    assert len(calls) - stop <= needed - 2
    assert capsys.readouterr().out.count("went on from an interrupted run") == 1
    assert_same_state(*(nybble.load_model(x).model.state_dict() for x in ("out", "whole")))

    stop = len(calls) + 4
    assert command("other", *options) != 0
    assert command("other", *options, "--signed-scales") == 0
    assert command("whole", *options, "--force") == 0
    assert "went on" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 4, "size": 100}, "either bits or a size"),
        ({"bits": float("nan")}, "bits must be a positive number"),
        ({"bits": 4, "quant": "int8"}, "bits chooses the formats, so quant cannot name one"),
        ({"size": 10**6, "head": "nf4"}, "size chooses the formats, so head cannot name one"),
        ({"bits": 4, "calibration": False}, "a size needs calibration"),
        ({"method": "distill", "calibration": False}, "the method distill needs calibration"),
        ({"distill_tokens": 5}, "distill_tokens has no effect"),
    ],
)
def test_options_that_do_not_go_together(options, cause):
    with pytest.raises(ValueError, match=cause):
        nybble.quantize_model(tiny_models.llama(), **options)
