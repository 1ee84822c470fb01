import copy
import json

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import nybble
import nybble.functional as F
from nybble.cli import main
from nybble.errors import ModelError
from nybble.generation.loop import encode_prompt, generate
from nybble.models.hub.loading import load_model
from nybble.models.quantize.weights import Weights
from nybble.nn import Linear4bit

from support import tiny_models
from support.numerics import assert_same_bits, relative_error


def with_decoded_weights(dense, quantized):
    """Give the float model the values that the quantized one stands for."""
    for name, layer in quantized.named_modules():
        if isinstance(layer, Linear4bit):
            twin = dense.get_submodule(name)
            weight = F.dequantize_4bit(layer.weight, layer.weight.quant_state)
            twin.weight.data = weight if isinstance(twin, nn.Linear) else weight.T
    return dense


@pytest.mark.parametrize(
    ("build", "layers", "quant"), [(tiny_models.llama, 14, "nf4"), (tiny_models.gpt2, 8, "fp4")]
)
def test_language_models(layer_device, build, layers, quant):
    model, tokens = build().to(layer_device), tiny_models.tokens(layer_device)
    dense = copy.deepcopy(model)
    report = nybble.quantize_model(model, quant)
    assert len(report.quantized) == layers
    assert model.get_submodule(report.quantized[0]).weight.quant_type == quant
    assert "output head" in report.skipped["lm_head"]
    assert "not a linear layer (Embedding)" in report.skipped.values()
    logits = model(tokens).logits
    assert relative_error(logits, dense(tokens).logits) < 0.2
    assert relative_error(logits, with_decoded_weights(dense, model)(tokens).logits) < 2e-4


@pytest.mark.parametrize("build", [tiny_models.llama, tiny_models.gpt2])
def test_language_models_in_int8(layer_device, build):
    model, tokens = build().to(layer_device), tiny_models.tokens(layer_device)
    expected = model(tokens).logits
    report = nybble.quantize_model(model, "int8")
    layers = [model.get_submodule(name) for name in report.quantized]
    assert {(layer.weight.dtype, layer.state.threshold) for layer in layers} == {(torch.int8, 6.0)}
    saved = sum(3 * layer.weight.numel() - 4 * layer.out_features for layer in layers)
    assert report.bytes_before - report.bytes_after == saved
    assert 0 < relative_error(model(tokens).logits, expected) < 0.02


def test_an_encoder_decoder_keeps_what_it_asks_to_keep():
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4
    )
    model, tokens = transformers.T5ForConditionalGeneration(config).eval(), tiny_models.tokens()
    dense = copy.deepcopy(model)
    report = nybble.quantize_model(model)
    assert "full precision" in report.skipped["encoder.block.0.layer.1.DenseReluDense.wo"]
    logits = [
        item(tokens, decoder_input_ids=tokens).logits
        for item in (model, with_decoded_weights(dense, model))
    ]
    assert relative_error(*logits) < 2e-4


@torch.no_grad()
def test_pytorchs_encoder_which_reads_weights_directly():
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2
    ).eval()
    dense, x = copy.deepcopy(model), torch.randn(2, 5, 64)
    report = nybble.quantize_model(model)
    assert {
        "layers.0.self_attn.out_proj",
        "layers.0.self_attn.in_proj_weight",
    } <= report.skipped.keys()
    mask = torch.zeros(2, 5, dtype=torch.bool)
    assert (
        relative_error(model(x, src_key_padding_mask=mask), with_decoded_weights(dense, model)(x))
        < 2e-4
    )


@pytest.mark.parametrize(
    ("nested", "scale_bytes"), [(False, 512 * 4 + 64), (True, 512 + 2 * 4 + 64 + 1024 + 4)]
)
def test_the_report_counts_every_byte(nested, scale_bytes):
    report = nybble.quantize_model(nn.Sequential(nn.Linear(256, 128)), compress_statistics=nested)
    assert report.bytes_before == (256 * 128 + 128) * 4
    assert report.bytes_after == 256 * 128 // 2 + 128 * 4 + scale_bytes
    assert str(report).startswith("1 layers in nf4: 131.6 kB -> ")


@pytest.mark.parametrize(
    ("skip", "count"),
    [(["down_proj"], 2), ("layers.1", 7), (["layers.*.mlp", "model.layers.0.self_attn.q_proj"], 7)],
)
def test_the_skip_list(skip, count):
    model = tiny_models.llama()
    report = nybble.quantize_model(model, skip=skip)
    skipped = [name for name, reason in report.skipped.items() if reason == "in the skip list"]
    assert (len(skipped), len(report.quantized)) == (count, 14 - count)
    assert all(type(model.get_submodule(name)) is nn.Linear for name in skipped)


def test_a_skip_entry_that_matches_nothing():
    with pytest.raises(ValueError, match="'proj' matches no module"):
        nybble.quantize_model(tiny_models.llama(), skip=["proj"])


def test_shared_tied_and_unusual_layers():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    shared, twin, tied, table = (
        nn.Linear(64, 64),
        nn.Linear(64, 64),
        nn.Linear(64, 64),
        nn.Embedding(64, 64),
    )
    twin.weight, tied.weight = shared.weight, table.weight
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    model = nn.ModuleList(
        [shared, shared, twin, tied, table, Scaled(64, 64), normed, nn.Linear(4, 4).double()]
    )
    report = nybble.quantize_model(model)
    assert report.quantized == ("0", "2")
    assert model[0] is model[1]
    assert model[0].weight is model[2].weight
    assert [report.skipped[name] for name in "3567"] == [
        "its weight is tied to 4",
        "it has a forward method of its own",
        "its weight is not a plain parameter",
        "its weight is torch.float64",
    ]
    assert nybble.quantize_model(model).skipped["0"] == "quantized already"


def test_layers_with_more_to_them_are_left_alone():
    class Linear(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    gated, marked = nn.Linear(8, 8), nn.Linear(8, 8)
    gated.gate, marked.role = nn.Parameter(torch.ones(8)), "query"
    model = nn.Sequential(Linear(8, 8), gated, marked)
    with torch.inference_mode():
        assert nybble.quantize_model(model).quantized == ("2",)
    assert model[2].role == "query"
    assert not model[2].weight.is_inference()


def test_adapters_stay_trainable():
    model = peft.get_peft_model(tiny_models.llama(), peft.LoraConfig(target_modules=["q_proj"]))
    assert len(nybble.quantize_model(model).quantized) == 14
    model(tiny_models.tokens()).logits.square().sum().backward()
    gradients = [item.grad for name, item in model.named_parameters() if "lora_B" in name]
    assert [bool(gradient.any()) for gradient in gradients] == [True, True]


@pytest.mark.parametrize("architecture", ["mamba", "falcon"])
def test_architectures_with_unusual_linear_layers(architecture):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    model, tokens = (
        transformers.AutoModelForCausalLM.from_config(config).eval(),
        tiny_models.tokens(),
    )
    expected = model(tokens).logits
    assert len(nybble.quantize_model(model, "int8").quantized) >= 3
    assert relative_error(model(tokens).logits, expected) < 0.02


@pytest.mark.parametrize("quant", ["nf4", "int8"])
@pytest.mark.parametrize("build", [tiny_models.llama, tiny_models.gpt2])
def test_a_saved_model_loads_in_transformers_with_bitsandbytes(bnb, build, quant, tmp_path):
    model, tokens = build(), tiny_models.tokens()
    nybble.quantize_model(model, quant, skip=["1.mlp"])
    folder = tiny_models.save(model, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    assert relative_error(loaded(tokens).logits, model(tokens).logits) < 0.01
    assert_same_bits(load_model(folder, device="cpu").model(tokens).logits, model(tokens).logits)
    with pytest.raises(ModelError, match="quantized already"):
        load_model(folder, "nf4")


def test_a_bare_layer_keeps_its_hooks_and_mode():
    layer, calls = nn.Linear(64, 8).eval(), []
    layer.register_forward_hook(lambda module, args, out: calls.append(module))
    nybble.quantize_model(layer)
    layer(torch.randn(64))
    assert (type(layer), layer.training, calls) == (Linear4bit, False, [layer])
    assert layer.weight.module is layer


def test_a_non_finite_weight_is_named_and_nothing_changes():
    model = tiny_models.llama()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj.*NaN"):
        nybble.quantize_model(model)
    assert not any(isinstance(module, Linear4bit) for module in model.modules())


def test_bad_arguments():
    with pytest.raises(ValueError, match="nf3"):
        nybble.quantize_model(nn.Linear(4, 4), "nf3")
    with pytest.raises(ValueError, match="meta"):
        nybble.quantize_model(nn.Linear(4, 4, device="meta"))
    with pytest.raises(TypeError, match="str"):
        nybble.quantize_model("gpt2")


def as_bin_shards(folder):
    weights = safetensors.torch.load((file := folder / "model.safetensors").read_bytes())
    file.unlink()
    names = {key: f"pytorch_model-{number % 2}.bin" for number, key in enumerate(weights)}
    for name in set(names.values()):
        torch.save({key: x for key, x in weights.items() if names[key] == name}, folder / name)
    index = {"metadata": {}, "weight_map": names}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def test_a_quantized_model_in_bin_shards(tmp_path):
    model, tokens = tiny_models.llama(), tiny_models.tokens()
    nybble.quantize_model(model, method="absmax")
    tiny_models.save(model, tmp_path)
    as_bin_shards(tmp_path)
    assert_same_bits(load_model(tmp_path, device="cpu").model(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(
    ("build", "quant", "is_pickled"),
    [
        (tiny_models.llama, "int8", True),
        (tiny_models.gpt2, "nf4", False),
        (lambda: tiny_models.llama(tie_word_embeddings=True), "nf4", False),
    ],
)
def test_quantizing_while_loading_gives_the_same_model(
    layer_device, build, quant, is_pickled, tmp_path
):
    folder, tokens = tiny_models.save(build(), tmp_path), tiny_models.tokens(layer_device)
    if is_pickled:
        as_bin_shards(tmp_path)
    loaded, dense = (
        load_model(folder, quant, str(layer_device)),
        load_model(folder, None, str(layer_device)),
    )
    assert loaded.report == nybble.quantize_model(dense.model, quant, method="absmax")
    assert_same_bits(loaded.model(tokens).logits, dense.model(tokens).logits)


@pytest.mark.parametrize("command", ["generate", "quantize"])
def test_loading_never_holds_the_float_model(tmp_path, monkeypatch, command):
    earlier, alive, read = [], [], Weights.values_of

    def watched(self, target):
        assert target.weight.is_meta
        alive.append(sum(not storage.expired() for storage in earlier))
        values = read(self, target)
        earlier.append(torch.multiprocessing.reductions.StorageWeakRef(values.untyped_storage()))
        return values

    monkeypatch.setattr(Weights, "values_of", watched)
    monkeypatch.chdir(tmp_path)
    folder = tiny_models.save(tiny_models.llama().bfloat16(), tmp_path / "model")
    few = "--max-new-tokens=1" if command == "generate" else "--calibration-tokens=64"
    assert main([command, folder, "w1", "--device", "cpu", few]) == 0
    assert len(alive) == 14
    assert max(alive) <= 1


KEY = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weights: weights.pop(KEY), "lacks 1 weights: model.layers.0.mlp.up_proj"),
        (lambda weights: weights.pop("model.norm.weight"), "lacks 1 weights: model.norm.weight"),
        (lambda weights: weights[KEY].fill_(torch.inf), "up_proj: it holds NaN or infinite"),
        (lambda weights: weights.update({KEY: torch.ones(3, 3)}), r"has shape \(3, 3\)"),
    ],
)
def test_a_damaged_checkpoint(tmp_path, damage, cause):
    folder, file = tiny_models.save(tiny_models.llama(), tmp_path), tmp_path / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    damage(weights)
    safetensors.torch.save_file(weights, file)
    with pytest.raises(ModelError, match=cause):
        load_model(folder, "nf4", "cpu")


def test_a_model_that_is_quantized_already(tmp_path):
    folder, file = tiny_models.save(tiny_models.llama(), tmp_path), tmp_path / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "hqq"}})
    )
    with pytest.raises(ModelError, match="quantized already"):
        load_model(folder)


def test_the_chat_template_is_applied_if_there_is_one():
    assert encode_prompt(tiny_models.tokenizer(), "w1")["input_ids"].tolist() == [[2, 5, 3]]
    assert encode_prompt(tiny_models.tokenizer(chat=False), "w1")["input_ids"].tolist() == [[5]]


def test_generation_streams_and_respects_the_context():
    model, tokenizer, pieces = tiny_models.llama(), tiny_models.tokenizer(), []
    assert generate(model, tokenizer, "w1", 1000, pieces.append).tokens == 64 - 3
    assert len([piece for piece in pieces if piece]) > 10
    with pytest.raises(ModelError, match="cannot encode the prompt"):
        generate(model, tokenizer, "\udcff", 5, pieces.append)
    with pytest.raises(ModelError, match="token 95, but the model has 50"):
        generate(tiny_models.llama(vocab_size=50), tokenizer, "w91", 5, pieces.append)
    with pytest.raises(ModelError, match="context is 64"):
        generate(model, tokenizer, "w1 " * 70, 5, pieces.append)
