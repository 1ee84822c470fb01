import copy
import json
import os
import re
import weakref

import pytest
import torch

import nybble
from nybble.cli import main
from nybble.errors import ModelError
from nybble.models.evaluate import comparison
from nybble.models.evaluate.evaluation import evaluate
from nybble.models.evaluate.size_plot import Point, frontier, plot_sizes

from support import tiny_models
from support.numerics import relative_error


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    tiny_models.save(tiny_models.llama(), folder / "model")
    tiny_models.save(tiny_models.llama(intermediate_size=128), folder / "other")
    (folder / "text").write_text(tiny_models.text(150))
    options = ["--method", "absmax", "--embeddings", "int8", "--device", "cpu"]
    assert main(["quantize", str(folder / "model"), str(folder / "out"), *options]) == 0
    return folder


@pytest.fixture
def folders(originals, monkeypatch, capsys):
    monkeypatch.chdir(originals)
    capsys.readouterr()
    return originals


def test_the_figures_are_those_of_their_definitions(layer_device):
    dense, tokens = tiny_models.llama(initializer_range=0.1), torch.randint(4, 96, (3, 40))
    model = copy.deepcopy(dense)
    nybble.quantize_model(model)
    ours, exact = (item(tokens, labels=tokens) for item in (model, dense))
    result = evaluate(model.to(layer_device), list(tokens.split(1)), dense.to(layer_device))
    predictions = [
        torch.distributions.Categorical(logits=out.logits[:, :-1].double()) for out in (exact, ours)
    ]
    assert result.tokens == 3 * 39
    assert result.perplexity == pytest.approx(ours.loss.exp().item(), rel=1e-3)
    assert result.reference_perplexity == pytest.approx(exact.loss.exp().item(), rel=1e-3)
    assert result.kl == pytest.approx(
        torch.distributions.kl_divergence(*predictions).mean().item(), rel=0.01
    )
    agreement = (predictions[0].mode == predictions[1].mode).float().mean().item()
    assert result.top_token_agreement == pytest.approx(agreement, abs=0.01)
    assert all(x.requires_grad and x.grad is None for x in dense.parameters())


@pytest.mark.parametrize("name", ["0.self_attn.o_proj", "1.mlp.up_proj", "1.self_attn.q_proj"])
def test_a_layers_estimate_is_near_what_it_costs_alone(name):
    dense = tiny_models.llama(initializer_range=0.1)
    model, windows = copy.deepcopy(dense), list(torch.randint(4, 96, (12, 1, 64)))
    layer, twin = (item.get_submodule(f"model.layers.{name}") for item in (model, dense))
    nybble.quantize_model(layer)
    result = evaluate(model, windows, dense)
    (found,) = result.layers
    assert found.kl == pytest.approx(result.kl, rel=0.3)
    inputs = []
    twin.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    dense(torch.cat(windows))
    assert found.relative_error == pytest.approx(
        relative_error(layer(inputs[0]), twin(inputs[0])), rel=1e-3
    )


def test_experts_are_measured_too():
    dense = tiny_models.experts()
    model = copy.deepcopy(dense)
    nybble.quantize_model(model, experts=True, skip="self_attn")
    layers = evaluate(model, [tiny_models.tokens()[:1]], dense).layers
    assert [x.name for x in layers] == [f"model.layers.{index}.mlp.experts" for index in (0, 1)]
    assert all(x.kl > 0 and 0.05 < x.relative_error < 0.3 for x in layers)


def test_a_model_that_gives_nan():
    model = tiny_models.llama()
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        evaluate(model, [tiny_models.tokens()[:1]])


def test_json_and_plot(folders, capsys):
    options = ["--reference", "model", "--text", "text", "--json", "--plot", "errors.svg"]
    assert main(["eval", "out", *options, "--device", "cpu"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["bytes"] == (folders / "out/model.safetensors").stat().st_size
    assert figures["tokens"] == 150 - 3
    assert 0 < figures["kl"] < 0.01
    assert len(figures["layers"]) == 15
    picture = (folders / "errors.svg").read_text()
    assert "mlp.down_proj" in picture
    assert "model.embed_tokens" in picture


def test_the_reference_is_by_default_the_source(folders, capsys, layer_device):
    assert main(["eval", "out", "--max-tokens", "100", "--device", str(layer_device)]) == 0
    text = capsys.readouterr().out
    assert re.search(r"KL divergence +0\.\d+.*top-token agreement.*costliest layers", text, re.S)
    os.rename("model", "moved")
    try:
        assert main(["eval", "out", "--max-tokens", "100", "--device", str(layer_device)]) == 0
    finally:
        os.rename("moved", "model")
    text, notes = capsys.readouterr()
    assert "perplexity" in text
    assert "--reference adds KL" in text
    assert "no reference" in notes


def test_several_models_get_the_figures_of_each_alone(folders, capsys, monkeypatch):
    options = ["--text", "text", "--json", "--device", "cpu"]
    assert main(["eval", "out", *options]) == 0
    alone, loaded, load = json.loads(capsys.readouterr().out), [], comparison.load_candidate

    def after_the_last_is_freed(*args):
        assert not any(model() for model in loaded)
        loaded.append(weakref.ref((candidate := load(*args)).model))
        return candidate

    monkeypatch.setattr(comparison, "load_candidate", after_the_last_is_freed)
    assert main(["eval", "out", "other", *options, "--plot", "sizes.svg"]) == 0
    figures = json.loads(capsys.readouterr().out)
    out, other = figures["models"]
    for name in ("bytes", "kl", "top_token_agreement", "perplexity"):
        assert out[name] == pytest.approx(alone[name], rel=1e-3)
    assert figures["reference"]["perplexity"] == pytest.approx(alone["reference_perplexity"])
    assert (out["kind"], other["kind"], len(loaded)) == ("nybble", "floats", 2)
    assert out["bits_per_weight"] < 10 < 32 < other["bits_per_weight"] < 32.5
    picture = (folders / "sizes.svg").read_text()
    assert all(f"<!-- {text} -->" in picture for text in ("out", "other", "nybble", "floats"))


def test_a_model_that_fails_costs_only_its_own_row(folders, capsys, tmp_path):
    model = tiny_models.llama()
    model.lm_head.weight.data[3] = torch.nan
    broken = tiny_models.save(model, tmp_path)
    assert main(["eval", broken, "out", "--text", "text", "--device", "cpu"]) == 1
    text, notes = capsys.readouterr()
    assert re.search(r"\nout +nybble +[\d.]+ kB +[\d.]+ +0\.\d{4} +[\d.]+% +[\d.]+\n", text)
    assert f"left out {broken}: the model gives NaN" in notes


def test_only_the_best_points_of_a_kind_are_joined(tmp_path):
    points = [Point(*x) for x in [("c", "", 3, 0.1), ("worse", "", 2, 0.6), ("a", "", 1, 0.5)]]
    assert [point.label for point in frontier(points)] == ["a", "c"]
    for kl, cause in (0.0, "nothing to plot"), (float("nan"), "cannot plot a"):
        with pytest.raises(ModelError, match=cause):
            plot_sizes([("a", "GGUF", 1, kl)], "", tmp_path / "sizes.png")


def test_a_model_against_itself(folders, capsys):
    assert main(["eval", "model", "--reference", "model", "--text", "text", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["kl"], figures["top_token_agreement"], figures["layers"]) == (0, 1, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model --plot a.png", "needs a --reference"),
        ("model other --plot a.png", "needs a --reference"),
        ("out ./nowhere", "no model folder"),
        ("out --plot a.doc", "picture format"),
        ("out --plot nowhere/a.png", "no folder nowhere"),
        ("out --text model", "has no Parquet"),
        ("out --reference ./nowhere", "no model folder"),
        ("out --reference other", "does not match the model at model.layers.0.mlp"),
    ],
)
def test_a_mistake_ends_in_one_line(folders, capsys, arguments, cause):
    assert main(["eval", *arguments.split(), "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
