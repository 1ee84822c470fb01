"""int4 and fp8 folders are compressed-tensors, which that package reads back."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nybble
from nybble.cli import main

from support import tiny_models
from support.families import model_of
from support.numerics import assert_same_bits, relative_error
from support.other_tools import read_by_compressed_tensors
from support.published import values_of

pytestmark = pytest.mark.usefixtures("one_thread")


def written(model, folder, *flags):
    source = tiny_models.save(model, folder / "floats")
    assert main(["quantize", source, str(folder / "out"), "--device", "cpu", *flags]) == 0
    return folder / "out"


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("quant", ["int4", "int4_symmetric", "fp8"])
def test_the_package_reads_the_weights_that_calibration_chose(quant, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(tiny_models.text(300))
    model, flags = model_of(num_hidden_layers=1).bfloat16(), ["--calibration", str(text)]
    out = written(model, tmp_path, "--quant", quant, "--skip", "v_proj", *flags)
    assert "by gptq\n" in (report := capsys.readouterr().out)
    assert "written as compressed-tensors" in report
    options = {"calibration": text, "tokenizer": tiny_models.tokenizer(), "skip": ["v_proj"]}
    model = nybble.load_model(tmp_path / "floats", None, "cpu", dtype="auto").model
    names = nybble.quantize_model(model, quant, **options).quantized
    theirs, ours = read_by_compressed_tensors(out), nybble.load_model(out, device="cpu").model
    assert len(names) == 6
    for name in names:
        assert_same_bits(values_of(ours, name), values_of(model, name))
        assert torch.equal(theirs[name], values_of(model, name, torch.bfloat16))


@pytest.mark.parametrize(
    ("family", "quant", "key"),
    [
        ("mixtral", "int4", "block_sparse_moe.experts.5.w3.weight_packed"),
        ("qwen3_moe", "fp8", "mlp.experts.5.up_proj.weight_scale"),
    ],
)
def test_experts_are_written_apart_under_their_usual_names(family, quant, key, tmp_path):
    flags = "--quant", quant, "--experts", quant, "--method", "absmax"
    out = written(model := model_of(family), tmp_path, *flags)
    assert f"model.layers.0.{key}" in load_file(out / "model.safetensors")
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", f"model.layers.0.{key.split('.')[0]}.gate"} <= set(ignored)
    nybble.quantize_model(model, quant, method="absmax", experts=True)
    ours = nybble.load_model(out, device="cpu").model
    for name in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.mlp.experts.{name}"
        assert_same_bits(values_of(ours, name), values_of(model, name))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_transformers_opens_symmetric_int4_with_no_option(family, tmp_path):
    flags = "--quant", "int4_symmetric", "--experts", "int4_symmetric", "--method", "absmax"
    out = written(model_of(family), tmp_path, *flags, "--blocksize", "32")
    tokens = tiny_models.tokens()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    ours = nybble.load_model(out, device="cpu").model
    assert relative_error(theirs(tokens).logits, ours(tokens).logits) < 1e-3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--embeddings", "int4"], "quantized embeddings"),
        (["--head", "int8"], "layers in int8"),
        (["--blocksize", "128"], "rows of 64, which groups of 128 do not fill"),
    ],
)
def test_what_the_container_cannot_hold_is_saved_as_before(flags, cause, tmp_path, capsys):
    out = written(model_of(), tmp_path, "--quant", "int4", "--method", "absmax", *flags)
    assert (
        f"not written as compressed-tensors, since the model has {cause}" in capsys.readouterr().out
    )
    model = nybble.load_model(out, device="cpu").model
    assert model.model.layers[0].mlp.up_proj.packed_weight().format.name == "int4"
