"""The decoder's logits, held against transformers' for each family."""

import peft
import pytest
import torch

import nybble
from nybble.errors import ModelError
from nybble.generation import decoder
from nybble.generation.native_decoder import decoder_for
from nybble.generation.obstacles import obstacle_to_decoder
from nybble.models.families import FAMILIES

from support import families
from support.families import SERVED_MIXTURES, SETTINGS, model_of
from support.formats import DISTINCT


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(decoder, "GPU_CHUNK", 8)
    monkeypatch.setattr(decoder, "SMALL_CHUNK", 8)


def assert_same_logits(model, *args, **options):
    families.assert_same_logits(model, decoder.Decoder, *args, **options)


def test_each_family_has_a_case():
    assert {type(model_of(family)).__name__ for family in (*SETTINGS, *SERVED_MIXTURES)} == set(
        FAMILIES
    )


@pytest.mark.parametrize("family", SETTINGS)
def test_a_family(layer_device, family):
    assert_same_logits(model_of(family, layer_device))


@pytest.mark.parametrize("family", SERVED_MIXTURES)
def test_a_mixture_in_floats_packed_and_with_an_adapter(layer_device, family, float_products):
    assert_same_logits(model := model_of(family, layer_device))
    nybble.quantize_model(model, method="absmax", experts=True)
    assert_same_logits(model)
    stacks = {"target_parameters": ["experts.down_proj"], "target_modules": ["v_proj"]}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**stacks, init_lora_weights=False))
    assert type(decoder_for(model, nybble.Cache())) is decoder.Decoder
    assert_same_logits(adapted.eval().get_base_model())


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 0.04), (torch.bfloat16, 0.3)])
def test_in_16_bits(layer_device, family, dtype, limit):
    assert_same_logits(model_of(family, layer_device).to(dtype), limit=limit)


@pytest.mark.parametrize("quant", DISTINCT)
def test_a_quantized_model_with_an_adapter(layer_device, quant, float_products):
    model = model_of("qwen2", layer_device)
    nybble.quantize_model(model, quant, method="absmax", embeddings=True, threshold=0.0)
    # int8 rounds its input, so a tiny difference can change a code.
    limit = 0.15 if quant == "int8" else 1e-3
    assert_same_logits(model, limit=limit)
    lora = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    assert_same_logits(peft.get_peft_model(model, lora).eval().get_base_model(), limit=limit)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3"])
def test_sizes_that_the_fastest_kernels_take(family):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 16}
    model = model_of(family, "cuda", **sizes, initializer_range=0.07).half()
    nybble.quantize_model(model, method="absmax")
    assert_same_logits(model, limit=0.03)


def test_phi3_rotates_long_prompts_in_its_other_way(layer_device):
    model, cache = model_of("phi3", layer_device), nybble.Cache()
    row = torch.randint(96, (50,)).tolist()
    for length in (20, 50, 32):
        assert_same_logits(model, cache=cache, rows=[row[:length]])
    with pytest.raises(ModelError, match="changes its rotations after 32"):
        decoder.Decoder(model, cache).start([row[:30]], 4)


@pytest.mark.parametrize("kind", [decoder.Decoder, decoder_for])
def test_an_int8_cache_is_smaller_and_nearly_as_exact(layer_device, monkeypatch, kind):
    monkeypatch.setattr("nybble.generation.cache._GRAIN", 4)
    model, plain, small = model_of("qwen2", layer_device), nybble.Cache(), nybble.Cache(int8=True)
    rows = torch.randint(96, (2, 30)).tolist()
    for length in (12, 30):  # it grows
        for cache, limit in ((plain, 1e-3), (small, 0.2)):
            starts = [row[:length] for row in rows]
            families.assert_same_logits(model, kind, cache=cache, rows=starts, limit=limit)
    assert small.memory.nbytes + small.scales.nbytes == plain.memory.nbytes * (16 + 4) // 64


def test_a_kept_cache_reads_only_what_is_new(layer_device, monkeypatch):
    monkeypatch.setattr("nybble.generation.cache._GRAIN", 4)
    model, cache, read = model_of(device=layer_device), nybble.Cache(), []
    first = list(range(4, 20))
    assert_same_logits(model, cache=cache, rows=[first])
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: read.append(args[0].numel()))
    for row, new in [(first[:9] + list(range(40, 51)), 7), (first[:8], 1)]:
        read.clear()
        assert_same_logits(model, cache=cache, rows=[row])
        assert read[:5] == [new, 1, 1, 1, 1]
    assert_same_logits(model_of(device=layer_device), cache=cache, rows=[first])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.train(), "training mode"),
        (lambda model: model.model.layers[1].to("meta"), "several devices"),
        (lambda model: model.model.layers[1].register_forward_hook(print), "has a hook"),
        (lambda model: vars(model.model.layers[0].mlp).update(forward=abs), "of its own"),
        (lambda model: setattr(model.model, "norm", torch.nn.LayerNorm(64)), "by LayerNorm"),
        (lambda model: model.model.norm.half(), "not all in its dtype"),
        (lambda model: setattr(model.config, "hidden_act", "relu"), "activation relu"),
    ],
)
def test_what_the_decoder_would_miss_is_an_obstacle(change, cause):
    change(model := model_of())
    assert cause in obstacle_to_decoder(model)
