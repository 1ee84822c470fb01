"""Embeddings, tied heads, convolutions and fused experts."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import nybble
from nybble.models.quantize.dequantize import dequantize_model
from nybble.models.quantize.report import model_bytes

from support import tiny_models
from support.numerics import assert_same_bits, relative_error

# Against the float model, and against the model with the decoded weights. int8 products also
# round their inputs.
LIMITS = {"nf4": (0.25, 5e-4), "int8": (0.03, 0.02)}


def gemma():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 1}
    return transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(vocab_size=96, **sizes))


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic", num_labels=64
    )
    return transformers.ResNetForImageClassification(config).eval()


def decoded(model):
    dense = copy.deepcopy(model)
    dequantize_model(dense, torch.float32)
    return dense


LANGUAGE_MODELS = {
    "tied": (lambda: tiny_models.llama(tie_word_embeddings=True), ["embeddings"]),
    "untied": (tiny_models.llama, ["embeddings", "head"]),
    "gpt2": (tiny_models.gpt2, ["head", "embeddings"]),
    "gemma": (gemma, ["head"]),
    "mixtral": (tiny_models.experts, ["experts"]),
    "gpt_oss": (lambda: tiny_models.experts("gpt_oss"), ["experts"]),
}


@pytest.mark.parametrize(
    ("architecture", "quant"),
    [
        *zip(LANGUAGE_MODELS, ["nf4", "int8"] * 3, strict=True),
        ("tied", "int8"),
        ("untied", "nf4"),
    ],
)
def test_language_models_run_save_and_load(layer_device, architecture, quant, tmp_path):
    build, kinds = LANGUAGE_MODELS[architecture]
    model, tokens = build().eval().to(layer_device), tiny_models.tokens(layer_device)
    expected, size = model(tokens).logits, model_bytes(model)
    skip = ["self_attn"] if kinds == ["experts"] else []  # so that the routing stays the same
    report = nybble.quantize_model(model, quant, skip=skip, **dict.fromkeys(kinds, True))
    assert "stock bitsandbytes cannot read" in str(report)
    assert report.bytes_after < 0.45 * size
    logits = model(tokens).logits
    assert 0 < relative_error(logits, expected) < LIMITS[quant][0]
    assert relative_error(logits, decoded(model)(tokens).logits) < LIMITS[quant][1]

    folder = tiny_models.save(model.cpu(), tmp_path)
    loaded = nybble.load_model(folder, device="cpu").model
    assert model_bytes(loaded) == report.bytes_after
    assert_same_bits(loaded.to(layer_device)(tokens).logits, logits)
    on_device = nybble.load_model(folder, device=layer_device).model
    # A GPU computes in 16 bits, which may send a token to another expert.
    errors = (on_device(tokens).logits - logits).norm(dim=-1) / logits.norm(dim=-1)
    assert errors.median() < 0.03
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_a_tied_head_is_stored_once_and_stays_tied(layer_device, quant):
    model, other = (tiny_models.llama(tie_word_embeddings=True) for _ in range(2))
    other_floats, tokens = copy.deepcopy(other.state_dict()), tiny_models.tokens(layer_device)
    for item in model, other:
        nybble.quantize_model(item, method="absmax", head=quant)
        item.to(layer_device)
    assert not [key for key in model.state_dict() if "lm_head" in key]
    others_logits = other(tokens).logits
    other.load_state_dict(model.state_dict())
    for twin in other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.lm_head.weight is twin.model.embed_tokens.weight
        twin.tie_weights()
        assert_same_bits(twin(tokens).logits, model(tokens).logits)
    model.load_state_dict(other_floats)
    assert relative_error(model(tokens).logits, others_logits) < 0.01


def test_a_tie_allows_one_format_and_respects_the_skip_list():
    model = tiny_models.llama(tie_word_embeddings=True)
    with pytest.raises(ValueError, match="tied, so they need the same format"):
        nybble.quantize_model(model, embeddings="int8", head="nf4")
    report = nybble.quantize_model(model, embeddings="int8", skip=["lm_head"])
    assert report.skipped["model.embed_tokens"] == "its weight is tied to lm_head"
    assert report.needs_nybble == ()


def test_a_table_that_four_layers_share(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_kv=16, d_ff=64, num_layers=1)
    model, tokens = transformers.T5ForConditionalGeneration(config).eval(), tiny_models.tokens()
    expected = model(tokens, decoder_input_ids=tokens).logits
    nybble.quantize_model(model, "int8", embeddings=True)
    assert model.lm_head.weight is model.encoder.embed_tokens.weight is model.shared.weight
    assert [tuple(x.shape) for x in model.state_dict().values()].count((96, 64)) == 1
    assert relative_error(model(tokens, decoder_input_ids=tokens).logits, expected) < 0.05
    model.save_pretrained(tmp_path)


def test_weights_that_the_model_reads_itself_are_left_alone():
    config = transformers.MambaConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1)
    model = transformers.MambaForCausalLM(config).eval()
    expected = model(tiny_models.tokens()).logits
    report = nybble.quantize_model(model, "int8", head=True, convolutions=True)
    assert report.skipped["lm_head"] == "its parent reads the weight directly"
    assert report.skipped["backbone.layers.0.mixer.conv1d"] == "too small to gain from it"
    assert relative_error(model(tiny_models.tokens()).logits, expected) < 0.02


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_convolutions(layer_device, quant):
    model, images = resnet().to(layer_device), torch.randn(2, 3, 32, 32).to(layer_device)
    expected, other = model(images).logits, resnet().to(layer_device)
    for item in model, other:
        report = nybble.quantize_model(item, quant, convolutions=True)
    assert report.bytes_after < 0.3 * report.bytes_before
    assert report.needs_nybble == ("quantized convolutions",)
    logits = model(images).logits
    assert 0 < relative_error(logits, expected) < LIMITS[quant][0]
    assert relative_error(logits, decoded(model)(images).logits) < 2 * LIMITS[quant][1]
    other.load_state_dict(model.state_dict())
    for twin in other, pickle.loads(pickle.dumps(model)):
        assert relative_error(twin(images).logits, logits) < 1e-6
    assert model.bfloat16()(images.bfloat16()).logits.dtype == torch.bfloat16
    assert set(nybble.quantize_model(model).skipped.values()) >= {"quantized already"}


def test_a_language_model_with_convolutions_saves_and_loads(tmp_path):
    config = transformers.MambaConfig(vocab_size=96, hidden_size=128, num_hidden_layers=1)
    model, tokens = transformers.MambaForCausalLM(config).eval(), tiny_models.tokens()
    assert (
        "backbone.layers.0.mixer.conv1d"
        in nybble.quantize_model(model, convolutions="int8").quantized
    )
    loaded = nybble.load_model(tiny_models.save(model, tmp_path), device="cpu").model
    assert_same_bits(loaded(tokens).logits, model(tokens).logits)


def test_experts_are_reported_unless_asked_for():
    report = nybble.quantize_model(tiny_models.experts())
    assert "only on request" in report.skipped["model.layers.0.mlp.experts.gate_up_proj"]


@pytest.mark.parametrize(
    ("quant", "shape"), [("nf4", (4, 64, 64)), ("nf4", (3, 7, 9)), ("int8", (4, 8, 8))]
)
def test_any_use_of_a_stack_gives_its_values_and_gradients(layer_device, quant, shape):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = nn.Parameter(torch.randn(shape))

    module = Experts().to(layer_device)
    nybble.quantize_model(module, experts=quant)
    x = torch.randn(shape[0], 5, shape[1]).to(layer_device).requires_grad_()
    uses = [
        lambda stack: x[0] @ stack[-1],
        lambda stack: nn.functional.linear(x[0] @ stack[0], stack[torch.tensor(1)]),
        lambda stack: torch.bmm(x, stack),
        lambda stack: x[:2] @ stack[torch.tensor([2, 0])],
        lambda stack: stack[1].T @ x[0].T,
    ]
    for use in uses:
        ours, exact = use(module.stack), use(decoded(module).stack)
        assert relative_error(ours, exact) < LIMITS[quant][1]
        gradients = [torch.autograd.grad(out.sum(), x)[0] for out in (ours, exact)]
        assert relative_error(*gradients) < 5e-4
    with pytest.raises(IndexError):
        module.stack[shape[0]]
    with pytest.raises(RuntimeError, match="frozen"):
        module.stack.zero_()
