"""absmax, search and gptq: the same format, with less and less error."""

import copy

import pytest
import torch
import transformers
from torch import nn

import nybble
from nybble.formats.four_bit import TABLES
from nybble.formats.weight import FORMATS
from nybble.formats.weights.four_bit import NF4
from nybble.models.calibrate import gptq
from nybble.models.evaluate.evaluation import evaluate
from nybble.models.quantize.dequantize import float_weight
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import model_bytes

from support import tiny_models
from support.numerics import assert_nearest, decode_4bit, relative_error, scales_by_value, unpack


def quantized(model, *args, **options):
    model = copy.deepcopy(model)
    nybble.quantize_model(model, *args, **options)
    return model


def correlated_inputs(tokens, width):
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(1))
    spectrum = 1 / torch.arange(1, width + 1)
    return (torch.randn(tokens, width) * spectrum) @ mixing * (mixing[0] / 2).exp()


def state_of(layer):
    return layer.weight.quant_state


@pytest.mark.parametrize("signed", [False, True])
def test_the_search_finds_the_best_of_its_scales(layer_device, signed):
    matrix, importance = torch.randn(50, 128), torch.randn(128).exp()
    grid = NF4().grid(matrix.to(layer_device))
    grid.fit(matrix.to(layer_device), importance.to(layer_device), signed)
    found = grid.scales.cpu()
    blocks, weights = matrix.view(-1, 64).double(), importance.repeat(50).view(-1, 64)

    def errors(scales):
        values = scales[:, None, None] * torch.tensor(TABLES["nf4"])
        return ((blocks[..., None] - values).square().amin(2) * weights).sum(1)

    multiples = [sign * step / 64 for step in range(36, 100) for sign in (1, -1)[: 1 + signed]]
    best = torch.stack([errors(blocks.abs().amax(1) * multiple) for multiple in multiples]).amin(0)
    assert errors(found).sum() < 1.002 * best.sum()
    assert bool((found < 0).any()) == signed


@pytest.mark.parametrize("quant", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "blocksize"), [((64, 256), 64), ((71, 45), 32), ((9, 96), 256)])
def test_search_rounds_against_the_stored_scales(layer_device, quant, shape, blocksize):
    dense = nn.Linear(shape[1], shape[0], device=layer_device)
    dense.weight.data = (torch.randn(shape) * torch.randn(shape[0], 1).exp()).to(layer_device)
    layer, plain = (
        quantized(dense, quant, method=method, blocksize=blocksize)
        for method in ("search", "absmax")
    )
    state = state_of(layer)
    chosen = state.code.cpu()[unpack(layer.weight, dense.weight.numel())]
    assert_nearest(dense.weight.detach(), chosen, state)
    errors = [
        relative_error(decode_4bit(x.weight, state_of(x)), dense.weight) for x in (layer, plain)
    ]
    assert errors[0] < 0.97 * errors[1]
    assert layer.state_dict().keys() == plain.state_dict().keys()
    assert model_bytes(layer) == model_bytes(plain)


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_scales_stay_positive_and_zeros_exact_after_nesting(layer_device, method):
    dense = nn.Linear(64, 512)
    dense.weight.data *= 10 ** (-7 * torch.rand(512, 1))
    dense.weight.data[5] = 0
    layer = quantized(dense.to(layer_device), method=method, calibration=torch.randn(99, 64))
    assert (scales_by_value(state_of(layer), 512 * 64) > 0).all()
    assert not float_weight(layer, torch.float32)[5].any()


@pytest.mark.gpu
@pytest.mark.parametrize("quant", FORMATS)
def test_a_graph_rounds_panels_as_the_grid_does(quant, monkeypatch):
    format, weight = Recipe(quant).format(), torch.randn(24, 288, device="cuda")
    statistics = gptq.InputStatistics(correlated_inputs(500, 288).cuda(), False, format.is_rotated)

    def rounded():
        grid = format.grid(weight)
        grid.fit(weight, statistics.importance())
        return nybble.ops.dequantize(grid.pack(statistics.round(weight, grid)), torch.float32)

    replayed = rounded()
    monkeypatch.setattr(gptq, "PanelGraph", lambda grid: grid.round_panel)
    assert torch.equal(replayed, rounded())


def test_error_feedback_is_the_textbook_recursion(layer_device):
    weight, inputs = torch.randn(24, 320), correlated_inputs(500, 320)
    statistics = gptq.InputStatistics(inputs.to(layer_device))
    grid = NF4().grid(weight.to(layer_device))
    grid.scales = weight.view(-1, 64).abs().amax(1).to(layer_device)
    ranks = statistics.round(weight.to(layer_device), grid).cpu()

    hessian = inputs.double().T @ inputs.double()
    diagonal = hessian.diagonal().clone()
    inverse = (hessian + torch.diag(gptq.damping_of(diagonal))).inverse()
    left, expected = weight.double(), torch.empty_like(ranks)
    values = grid.scales.cpu().repeat_interleave(64).view(24, 320, 1) * torch.tensor(TABLES["nf4"])
    for column in diagonal.argsort(descending=True):
        misses = left[:, column, None] - values[:, column]
        expected[:, column] = best = misses.abs().argmin(1)
        step = inverse[column] / inverse[column, column]
        left = left - torch.outer(misses.gather(1, best[:, None])[:, 0], step)
        inverse = inverse - torch.outer(inverse[:, column], step)
    # A tie that float32 breaks otherwise changes the rest of its row.
    assert (ranks == expected).all(1).sum() >= 23


@pytest.mark.parametrize(
    ("quant", "options"),
    [
        ("nf4", {}),
        ("nf4", {"blocksize": 128, "compress_statistics": False}),
        ("nf4", {"signed_scales": True, "quant_storage": torch.bfloat16}),
        ("fp4", {}),
        ("int8", {}),
    ],
)
def test_each_method_beats_the_last_on_unseen_inputs(layer_device, quant, options):
    dense = nn.Linear(160, 96)
    nn.init.normal_(dense.weight)
    dense.to(layer_device)
    seen, unseen = correlated_inputs(2000, 160).to(layer_device).chunk(2)
    layers = [
        quantized(dense, quant, method="absmax", **options | {"signed_scales": False}),
        quantized(dense, quant, method="search", calibration=seen, **options),
        quantized(dense, quant, calibration=seen, **options),
    ]
    absmax, search, feedback = (
        relative_error(unseen @ float_weight(layer, torch.float32).T, unseen @ dense.weight.T)
        for layer in layers
    )
    assert search < 0.95 * absmax
    assert feedback < 0.8 * search


@pytest.mark.parametrize(
    ("build", "dtype"), [(tiny_models.llama, torch.bfloat16), (tiny_models.gpt2, torch.float32)]
)
def test_a_language_model_diverges_less_by_each_method(layer_device, build, dtype):
    dense = tiny_models.trained_looking(build()).to(layer_device, dtype)
    options = {"calibration": [tiny_models.text()], "tokenizer": tiny_models.tokenizer()}
    models = [
        quantized(dense, method="absmax"),
        quantized(dense, method="search", **options),
        quantized(dense, **options),
    ]
    assert {item.dtype for item in models[2].parameters()} == {dtype, torch.uint8}
    windows = list(torch.randint(4, 96, (4, 1, 64)))
    absmax, search, feedback = (
        evaluate(model.float(), windows, dense.float(), layers=False).kl for model in models
    )
    assert search < 0.8 * absmax
    assert feedback < 0.6 * search


def test_a_layer_makes_up_for_the_error_of_the_one_before():
    dense = nn.Sequential(nn.Linear(16, 256), nn.Linear(256, 64))
    seen, unseen = torch.randn(4000, 16).chunk(2)
    together = quantized(dense, calibration=seen)
    apart = nn.Sequential(together[0], quantized(dense[1], calibration=together[0](seen).detach()))
    errors = [relative_error(model(unseen), dense(unseen)) for model in (together, apart)]
    assert errors[0] < 0.7 * errors[1]


def test_the_default_is_the_best_method_that_can_run(tmp_path):
    assert nybble.quantize_model(nn.Linear(8, 8)).method == "search"
    assert nybble.quantize_model(nn.Linear(8, 8), "int8").method == "absmax"
    assert "not calibrated" in str(nybble.quantize_model(tiny_models.llama()))
    folder = tiny_models.save(tiny_models.llama(), tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert nybble.quantize_model(copy.deepcopy(model), calibration=False).method == "search"
    report = nybble.quantize_model(model, calibration_tokens=640)
    assert report.method == "gptq"
    assert "640 tokens of the built-in text; that is few" in str(report)


def test_a_model_that_text_alone_cannot_run_is_searched_unless_more_was_asked(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 96}, vision_config=sizes | {"num_attention_heads": 4}
    )
    folder = tiny_models.save(transformers.CLIPModel(config), tmp_path)
    model = transformers.CLIPModel.from_pretrained(folder)
    with pytest.raises((AttributeError, ValueError)):
        nybble.quantize_model(model, method="gptq")
    with pytest.warns(RuntimeWarning, match="not calibrated"):
        report = nybble.quantize_model(model)
    assert (report.method, len(report.quantized)) == ("search", 14)


def test_all_forms_of_calibration_agree(tmp_path):
    dense, tokens = tiny_models.llama(num_hidden_layers=1), torch.randint(4, 96, (4, 64))
    text = " ".join(tiny_models.WORDS[token] for token in tokens.view(-1))
    (tmp_path / "text").write_text(text)
    forms = [
        tokens,
        tokens.view(-1),
        iter(tokens.split(2)),
        {"input_ids": tokens, "labels": tokens},
        [{"input_ids": part} for part in tokens.split(1)],
        [text],
        [{"text": text}],
        tmp_path / "text",
        str(tmp_path / "text"),
    ]
    options = {"tokenizer": tiny_models.tokenizer(), "skip": ["mlp", "[kvo]_proj"]}
    first, *others = (quantized(dense, calibration=x, **options)(tokens).logits for x in forms)
    assert all(torch.equal(first, other) for other in others)


def test_layers_that_are_reused_unreached_or_given_some_rows():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.some, self.none, self.unused = (nn.Linear(64, 64) for _ in range(4))

        def forward(self, x):
            x = self.first(self.first(x))
            chosen = x[:, 0] > 0
            return x.index_put((chosen,), self.some(x[chosen])) + self.none(x[:0]).sum()

    dense, x = Routed().train(), torch.randn(300, 64)
    model = copy.deepcopy(dense)
    report = nybble.quantize_model(model, calibration=x)
    assert report.notes == ("calibration did not reach none, unused: quantized by search",)
    assert model.training
    for name in report.quantized:
        weight = float_weight(model.get_submodule(name), torch.float32)
        assert relative_error(weight, dense.get_submodule(name).weight) < 0.13


def test_an_encoder_decoder_and_pytorchs_encoder_are_reached():
    config = transformers.T5Config(vocab_size=96, d_model=64, d_kv=16, d_ff=64, num_layers=1)
    report = nybble.quantize_model(
        transformers.T5ForConditionalGeneration(config).half(), calibration=tiny_models.tokens()
    )
    assert "did not reach" not in str(report)
    encoder = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    assert nybble.quantize_model(encoder, calibration=torch.randn(2, 9, 64)).notes == ()
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("method", ["search", "gptq"])
@pytest.mark.parametrize(
    "inputs", [torch.zeros(4, 64), torch.ones(1, 64), torch.eye(64)[:2] * 1e12]
)
def test_degenerate_calibration_does_little_harm(method, inputs):
    dense = nn.Linear(64, 64)
    layer = quantized(dense, method=method, calibration=inputs)
    assert relative_error(float_weight(layer, torch.float32), dense.weight) < 0.13


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failed_calibration_changes_nothing(failure):
    def spoil(module, args, out):
        if failure is KeyboardInterrupt:
            raise KeyboardInterrupt
        return out * torch.inf

    model = tiny_models.llama().bfloat16().train()
    model.model.layers[1].input_layernorm.register_forward_hook(spoil)
    before = [*model.modules(), *model.parameters(), *model.buffers()]
    with pytest.raises(failure, match=r"layers\.1\.self_attn\.q_proj a NaN|^$"):
        nybble.quantize_model(model, calibration=tiny_models.tokens(), embeddings=True)
    after = [*model.modules(), *model.parameters(), *model.buffers()]
    assert list(map(id, before)) == list(map(id, after))
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "awq"}, "method must be one of"),
        ({"method": "gptq"}, "gptq needs calibration"),
        ({"method": "absmax", "calibration": torch.ones(1, 8)}, "uses no calibration"),
        ({"method": "absmax", "signed_scales": True}, "either sign"),
        ({"calibration": ["some text"]}, "needs a tokenizer"),
        ({"calibration": torch.ones(0, 8)}, "are empty"),
        ({"calibration": [torch.ones(1, 8), torch.ones(1, 9)]}, "first size only"),
        ({"embeddings": "nf3"}, "embeddings must be one of"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        nybble.quantize_model(nn.Linear(8, 8), **options)
