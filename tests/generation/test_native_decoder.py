"""The CPU's one call for all blocks, held against transformers."""

import copy

import peft
import pytest
import torch

import nybble
from nybble.generation.decoder import Decoder
from nybble.generation.native_decoder import NativeDecoder, decoder_for, runs_natively
from nybble.nn.quantized_parameter import PackedParameter

from support.families import SERVED_MIXTURES, SETTINGS, assert_same_logits, model_of
from support.grouped import random_weight

on_each_build = pytest.mark.not_on("reference", "gpu", "sycl-cpu")


@pytest.fixture(autouse=True)
def _all_prompts_in_the_one_call(monkeypatch):
    monkeypatch.setattr("nybble.generation.native_decoder._FEW_TOKENS", 10_000)


def quantized(family="qwen2", **changes):
    nybble.quantize_model(model := model_of(family, **changes), method="absmax")
    return model


def with_lora(model, **options):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@on_each_build
@pytest.mark.parametrize("family", [*SETTINGS, "qwen3_moe", "mixtral", "granitemoe"])
def test_a_family(fast_device, family):
    assert_same_logits(model_of(family), NativeDecoder, limit=1e-4)


@on_each_build
@pytest.mark.parametrize(("window", "head_size"), [(None, 72), (410, 10), (50, 16)])
def test_prompts_of_several_tiles_parts_and_chunks(fast_device, window, head_size):
    sizes = {"max_position_embeddings": 600, "num_attention_heads": 6, "hidden_size": 66}
    model = model_of("mistral", **sizes, head_dim=head_size, sliding_window=window)
    assert_same_logits(model, NativeDecoder, (530, 2, 70), limit=2e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_of_16_bits_rounds_only_its_cache(dtype):
    model = model_of("qwen3").to(dtype)
    limit = 12 * torch.finfo(dtype).eps
    assert_same_logits(model, NativeDecoder, limit=limit, oracle=copy.deepcopy(model).float())


@on_each_build
def test_weights_in_groups_of_every_kind_beside_nf4(fast_device):
    model = quantized(hidden_size=256, intermediate_size=256, initializer_range=0.05)
    layers = [layer for layer in model.modules() if isinstance(layer, nybble.nn.QuantizedLinear)]
    variants = ["gptq-reordered", "q4_k", "q6_k", "nvfp4", "fp8-blocks", None, "gptq", "mxfp4"]
    variants += ["trellis3", "q5_0", "trellis6", "q5_k", "q8_0", "trellis4"]
    for layer, variant in zip(layers, variants, strict=True):
        if variant is not None:
            weight = random_weight(variant, layer.out_features, layer.in_features)[0]
            layer.__class__ = nybble.nn.QuantizedLinear
            layer.weight = PackedParameter.from_packed(weight, torch.uint8)
    assert_same_logits(model, NativeDecoder, (3, 1), limit=1e-2)


@pytest.mark.parametrize("quant", ["int4", "fp8"])
def test_experts_in_groups(quant):
    nybble.quantize_model(model := model_of("gpt_oss"), quant, method="absmax", experts=True)
    assert_same_logits(model, NativeDecoder, limit=1e-3)


@on_each_build
@pytest.mark.every_build
def test_4_bits_with_an_adapter(fast_device):
    adapted = with_lora(quantized(initializer_range=0.1), r=3, use_rslora=True)
    assert_same_logits(adapted.get_base_model(), NativeDecoder, limit=1e-2)  # fixed point


@on_each_build
@pytest.mark.parametrize("family", SERVED_MIXTURES)
@pytest.mark.parametrize(("quant", "limit"), [("nf4", 1e-2), ("int8", 1e-4)])
def test_packed_experts(fast_device, family, quant, limit):
    changes = {"moe_intermediate_size": 64, "norm_topk_prob": quant == "int8"}
    model = model_of(family, initializer_range=0.1, **changes if family == "qwen3_moe" else {})
    nybble.quantize_model(model, quant, method="absmax", experts=True)
    nybble.models.dequantize_model(oracle := copy.deepcopy(model), torch.float32)
    assert_same_logits(model, NativeDecoder, (40, 1, 9), limit, oracle=oracle)


def test_a_router_that_gives_nan_spoils_the_logits():
    model = model_of("mixtral")
    model.model.layers[1].mlp.gate.weight.data[3] = torch.nan
    ours = NativeDecoder(model, nybble.Cache())
    ours.start([[4, 5]], 2)
    assert ours.read_prompts().isnan().all()


def test_it_follows_the_state_of_the_adapters():
    adapted = with_lora(model_of())
    with adapted.disable_adapter():
        assert_same_logits(adapted.get_base_model(), NativeDecoder)
    adapted.add_adapter("second", peft.LoraConfig(init_lora_weights=False))
    adapted.set_adapter("second")
    assert_same_logits(adapted.eval().get_base_model(), NativeDecoder)
    adapted.base_model.set_adapter(["default", "second"])
    assert not runs_natively(adapted)
    adapted.merge_adapter()
    assert_same_logits(adapted.get_base_model(), NativeDecoder)


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_lora(model_of(), use_dora=True).get_base_model(),
        lambda: with_lora(model_of(), lora_bias=True).get_base_model(),
        lambda: peft.get_peft_model(model_of(), peft.IA3Config()).eval().get_base_model(),
        lambda: quantized(intermediate_size=96),
        lambda: model_of("gpt_oss"),  # whose float experts are transposed
    ],
)
def test_other_layers_keep_their_own_products(make):
    assert type(decoder_for(make(), nybble.Cache())) is Decoder


def test_a_head_that_it_cannot_take_runs_as_it_is():
    model = model_of()
    model.lm_head.register_forward_hook(lambda _, __, logits: -logits)
    assert_same_logits(model, NativeDecoder)


def test_long_prompts_may_take_the_layers_own_products(monkeypatch):
    monkeypatch.setattr("nybble.generation.native_decoder._FEW_TOKENS", 10)
    monkeypatch.setattr("nybble.generation.decoder.SMALL_CHUNK", 22)  # the second chunk is short
    assert_same_logits(model_of(), NativeDecoder, limit=1e-4)


def test_a_step_past_the_cache_is_refused():
    ours = NativeDecoder(model_of(), nybble.Cache())
    ours.start([[4, 5]], 2)
    ours.lengths += 1000
    with pytest.raises(nybble.errors.BackendError, match="do not fit the cache"):
        ours.step()
