"""Encoders, encoder-decoders, speech, vision, and models opened for another task."""

import json
import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import nybble
from nybble.cli import main
from nybble.errors import ModelError
from nybble.models.quantize.dequantize import dequantize_model

from support import tiny_models
from support.numerics import assert_same_bits, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
TEXT, VISION = SIZES | {"vocab_size": 96}, SIZES | {"image_size": 16, "patch_size": 8}
TOKENS, IMAGES = {"input_ids": tiny_models.tokens()}, {"pixel_values": torch.rand(2, 3, 16, 16)}
DECODED = {"decoder_input_ids": tiny_models.tokens()}
WHISPER = {
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
    },
    **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
    **{"vocab_size": 96, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 10},
}
WAVLM = SIZES | {"conv_dim": [32], "conv_stride": [5], "conv_kernel": [10]}
# The settings, the input, and the method that text allows.
MODELS = {
    "BertForMaskedLM": (TEXT, TOKENS, "gptq"),
    "BertModel": (TEXT, TOKENS, "gptq"),
    "T5ForConditionalGeneration": (
        {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1},
        TOKENS | DECODED,
        "gptq",
    ),
    "WhisperForConditionalGeneration": (
        WHISPER,
        {"input_features": torch.rand(2, 8, 20)} | DECODED,
        "search",
    ),
    "WavLMForCTC": (WAVLM, {"input_values": torch.rand(2, 100)}, "search"),
    "ViTForImageClassification": (VISION, IMAGES, "search"),
    "CLIPModel": ({"text_config": TEXT, "vision_config": VISION}, TOKENS | IMAGES, "search"),
    "LlavaForConditionalGeneration": (
        {
            "text_config": TEXT,
            "vision_config": VISION,
            "image_token_index": 95,
            "vision_feature_layer": -1,
        },
        {"input_ids": torch.tensor([[4, 95, 95, 95, 95, 5]] * 2)} | IMAGES,
        "gptq",
    ),
}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(name):
    """Save the model as `model`, and return it with its input."""
    (settings, inputs, _), cls = MODELS[name], getattr(transformers, name)
    model = cls(cls.config_class(**json.loads(json.dumps(settings)))).eval()
    model.save_pretrained("model")
    if inputs.keys() & {"input_ids", "decoder_input_ids"}:
        tiny_models.tokenizer().save_pretrained("model")
    Path("model/preprocessor_config.json").write_text('{"size": 16}')
    return model, inputs


@pytest.mark.filterwarnings("ignore:not calibrated")
@pytest.mark.filterwarnings("ignore:Support for mismatched key_padding_mask")
@pytest.mark.parametrize("extras", ["", "--embeddings int8 --convolutions int8"])
@pytest.mark.parametrize("name", MODELS)
def test_quantizing_keeps_the_class_and_every_weight(capsys, bnb, name, extras):
    (dense, inputs), method = stored(name), MODELS[name][2]
    options = extras.split() + (
        ["--method", "absmax"] if extras else ["--calibration-tokens", "512"]
    )
    assert main(["quantize", "model", "out", "--device", "cpu", *options]) == 0, (
        capsys.readouterr().err
    )
    report = capsys.readouterr().out
    assert extras or (
        f"by {method}" in report and ("not calibrated" in report) == (method == "search")
    )
    assert Path("out/preprocessor_config.json").read_text() == '{"size": 16}'
    model = nybble.load_model("out", device="cpu").model
    assert type(model) is type(dense)
    out = model(**inputs)[0]
    if not extras:
        stock = type(dense).from_pretrained("out", device_map="cpu")
        assert name == "WavLMForCTC" or relative_error(stock(**inputs)[0], out) < 0.03
    dequantize_model(model, torch.float32)
    assert relative_error(model(**inputs)[0], out) < (0.03 if extras else 1e-3)
    assert model.state_dict().keys() == dense.state_dict().keys()
    for key, tensor in dense.state_dict().items():
        assert (model.state_dict()[key] - tensor).norm() <= 0.2 * tensor.norm(), key


@pytest.mark.filterwarnings("ignore:Support for mismatched key_padding_mask")
@pytest.mark.parametrize("name", [name for name in MODELS if name != "WavLMForCTC"])
def test_merging_keeps_the_class(capsys, name):
    dense, inputs = stored(name)
    adapted = peft.get_peft_model(
        dense, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    adapted.save_pretrained("adapter")
    assert main(["merge", "model", "adapter", "out", "--dtype", "float32", "--device", "cpu"]) == 0
    assert "100% of the adapter's effect survived" in capsys.readouterr().out
    merged = nybble.load_model("out", device="cpu").model
    assert type(merged) is type(dense)
    assert relative_error(merged(**inputs)[0], adapted(**inputs)[0]) < 1e-4


@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("BertModel", "SequenceClassification", {"task_type": "SEQ_CLS"}),
        ("BertForMaskedLM", "TokenClassification", {"task_type": "TOKEN_CLS"}),
        ("ViTForImageClassification", "ImageClassification", {"modules_to_save": ["classifier"]}),
    ],
)
def test_merging_an_adapter_with_a_head_of_its_own(name, task, settings):
    _, inputs = stored(name)
    auto = getattr(transformers, f"AutoModelFor{task}")
    base = nybble.load_model("model", "nf4", "cpu", model_class=auto, num_labels=5).model
    config = peft.LoraConfig(target_modules=".*(query|q_proj)", init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained("adapter")
    arguments = ["adapter", "out", "--base-quant", "nf4", "--dtype", "float32", "--device", "cpu"]
    assert main(["merge", *arguments]) == 0
    assert relative_error(auto.from_pretrained("out")(**inputs)[0], adapted(**inputs)[0]) < 1e-3


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("BertForMaskedLM", "eval model", "is a BertForMaskedLM, not a causal language model"),
        ("BertModel", "generate model w1", "is a BertModel, not a causal language model"),
        ("ViTForImageClassification", "quantize model out --method gptq", "pixel_values, not text"),
        ("WhisperForConditionalGeneration", "quantize model out --calibration a.txt", "not text"),
    ],
)
def test_what_needs_text_says_so(capsys, name, arguments, cause):
    stored(name)
    assert main(arguments.split()) == 1
    assert cause in capsys.readouterr().err


def test_a_decoder_that_was_saved_without_its_tied_head_generates(capsys):
    model, answers = tiny_models.llama(tie_word_embeddings=True), []
    for folder in tiny_models.save(model, "whole"), tiny_models.save(model.model, "bare"):
        assert main(["generate", folder, "w1", "--max-new-tokens", "4"]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1]


@pytest.mark.parametrize("quant", ["nf4", "int8"])
@pytest.mark.parametrize("task", ["ForSequenceClassification", "ForTokenClassification", "Model"])
def test_a_quantized_folder_opens_for_another_task(bnb, caplog, quant, task):
    model, tokens = tiny_models.llama(pad_token_id=0), tiny_models.tokens()
    nybble.quantize_model(model, quant, method="absmax", skip=["1.mlp"])
    tiny_models.save(model, "out")
    cls, expected = getattr(transformers, f"Llama{task}"), model.model(tokens)[0]
    ours = nybble.load_model("out", device="cpu", model_class=cls).model
    assert ("must be trained" in caplog.text) == (task != "Model")
    assert_same_bits(ours.base_model(tokens)[0], expected)
    stock = cls.from_pretrained("out", device_map="cpu")
    assert relative_error(stock.base_model(tokens)[0], expected) < 0.02
    for opened in ours, stock:
        assert opened(tokens)[0].isfinite().all()
        heads = [child for child in opened.children() if isinstance(child, nn.Linear)]
        assert [type(head) for head in heads] == [nn.Linear] * (task != "Model")


@pytest.mark.parametrize("kinds", [{}, {"embeddings": True}, {"head": "int8"}])
def test_transformers_edits_work_or_are_refused(kinds):
    model, tokens = tiny_models.llama(tie_word_embeddings="head" not in kinds), tiny_models.tokens()
    nybble.quantize_model(model, method="absmax", **kinds)
    expected = model(tokens).logits
    for twin in (
        nybble.load_model(tiny_models.save(model, "out"), device="cpu").model,
        pickle.loads(pickle.dumps(model)),
    ):
        twin.tie_weights()
        twin.set_attn_implementation("eager")
        with pytest.raises(ModelError, match="dequantize_model"):
            twin.dequantize()
        if kinds:
            with pytest.raises(ModelError, match="embeddings or its head are quantized"):
                twin.resize_token_embeddings(100)
            nybble.models.dequantize_model(twin, torch.float32)
        twin.resize_token_embeddings(100, mean_resizing=False)
        again = nybble.load_model(tiny_models.save(twin, "again"), None, "cpu").model
        assert relative_error(again(tokens).logits[..., :96], expected) < 0.02


READERS = {
    "nn.functional.linear(x, self.a.weight)": {"a"},
    "self.a(x.to(self.a.weight.dtype))": {"a"},
    "self.a(x.to(self.a.weight.device))": set(),
    "x if self.training else x @ self.inner.b.weight": {"inner.b"},
    "self.helper(x)": {"inner.b"},
    "x @ self.tied": {"a"},
    "sum(x @ layer.weight for layer in self.stack)": {"stack.0", "stack.1"},
    "x @ self.stack[1].weight": {"stack.0", "stack.1"},
    "super().forward(x)": {"a"},
    "self.a(x)": set(),
}
READER = """
class Base(nn.Module):
    def forward(self, x):
        return x @ self.a.weight
class Reader(Base):
    def __init__(self):
        super().__init__()
        self.a, self.inner = nn.Linear(64, 64), nn.ModuleDict(dict(b=nn.Linear(64, 64)))
        self.stack = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)])
        nn.init.normal_(self.a.weight)
    tied = property(lambda self: self.a.weight.T)
    def helper(self, x):
        return x @ self.inner.b.weight
    def forward(self, x):
        return {}
"""


@pytest.mark.parametrize("expression", READERS)
def test_a_layer_whose_weight_a_parent_reads_is_left_alone(expression):
    exec(READER.format(expression), scope := {"nn": nn})  # as at a prompt, with no source
    model, x = scope["Reader"]().eval(), torch.randn(3, 64)
    expected, report = model(x), nybble.quantize_model(model, "int8")
    assert report.skipped == dict.fromkeys(
        READERS[expression], "its parent reads the weight directly"
    )
    assert relative_error(model(x), expected) < 0.02
