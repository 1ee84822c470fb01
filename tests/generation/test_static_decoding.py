"""The static decoding loop, held against transformers' own."""

import functools
from unittest import mock

import pytest
import torch
import transformers

import nybble
from nybble.generation import static_decoding
from nybble.generation.loop import encode_prompt, generate

from support import tiny_models


@pytest.fixture(autouse=True)
def _small_cache(monkeypatch):
    monkeypatch.setattr(static_decoding, "_FIRST_ROOM", 8)
    monkeypatch.setattr(static_decoding, "_ALIGNMENT", 8)


def model_of(architecture="llama", device="cpu", **settings):
    """With large weights, so that the choice of tokens depends on all that came before."""
    common = tiny_models.llama(num_key_value_heads=2).config.to_dict()
    names = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads"
    settings |= {name: common[name] for name in names.split()}
    config = transformers.AutoConfig.for_model(
        architecture,
        **settings | {"num_hidden_layers": 3, "head_dim": 16, "initializer_range": 0.2},
        **{"eos_token_id": None, "pad_token_id": None, "bos_token_id": None},
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    return tiny_models.trained_looking(model).eval().to(device)


def answer(model, tokens=24, **options):
    """Return the pieces of text, and the notices."""
    pieces, notices = [], []
    options["on_notice"] = notices.append
    generate(model, tiny_models.tokenizer(), "w1 w2 w3", tokens, pieces.append, **options)
    return pieces, notices


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("gemma3_text", {"sliding_window": 6}),  # its norm is not the usual one
        ("mistral", {"sliding_window": 6}),
    ],
)
def test_the_static_loop_gives_the_same_text(layer_device, architecture, settings):
    model = model_of(architecture, layer_device, **settings)
    model.generation_config.repetition_penalty = 1.3
    expected = answer(model, static=False)
    assert len(set(expected[0])) > 5
    assert answer(model, static=True) == expected
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_quantized_layers_are_replayed(layer_device, quant):
    model = model_of(device=layer_device)
    nybble.quantize_model(model, quant, method="absmax")
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        assert answer(model, 8, static=True) == answer(model, 8, static=False)
    assert spy.call_count == (7 if layer_device.type == "cuda" else 0)


@pytest.mark.parametrize("tokens", [1, 2, 3, 9])
def test_it_stops_at_the_limit_and_at_the_end_of_the_answer(layer_device, tokens):
    model = model_of(device=layer_device)
    model.generation_config.no_repeat_ngram_size = 1
    expected = answer(model, tokens, static=False)
    assert answer(model, tokens, static=True) == expected
    last = "".join(expected[0]).split()[-1]
    model.generation_config.eos_token_id = [tiny_models.WORDS.index(last)]
    assert answer(model, 50, static=True) == expected


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text"])
def test_each_lean_step_gives_the_logits_of_the_plain_model(monkeypatch, architecture):
    model, found, take = model_of(architecture), [], static_decoding._Step.take

    def recording(step):
        assert model.config._attn_implementation != "sdpa"
        assert ("forward" in vars(model.model.norm)) == (architecture != "gemma3_text")
        found.append((step.token.item(), take(step)[0, -1]))
        return found[-1][1][None, None]

    monkeypatch.setattr(static_decoding._Step, "take", recording)
    answer(model, 20, static=True)  # the cache grows twice
    tokens, logits = zip(*found, strict=True)
    prompt = encode_prompt(tiny_models.tokenizer(), "w1 w2 w3")["input_ids"][0].tolist()
    expected = model(torch.tensor([[*prompt, *tokens]])).logits[0, -19:]
    torch.testing.assert_close(
        torch.stack(logits), expected, rtol=0, atol=2e-4 * expected.std().item()
    )


def test_all_blocks_share_one_compilation_after_the_first_token(monkeypatch):
    events, model = [], model_of()
    nybble.quantize_model(model, "nf4", method="absmax")
    expected = answer(model, 6)[0]

    def backend(graph, inputs):
        events.append(None)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    torch.compiler.reset()
    generate(model, tiny_models.tokenizer(), "w1 w2 w3", 6, events.append, compile=True)
    assert events == [expected[0], None, *expected[1:]]


def test_a_failure_to_compile_is_announced(monkeypatch):
    model, broken = model_of(), mock.Mock(side_effect=RuntimeError("no compiler\nat all"))
    monkeypatch.setattr(torch, "compile", lambda _: broken)
    expected = answer(model)[0], ["decoding without torch.compile: no compiler"]
    assert answer(model, compile=True) == expected


def test_another_kind_of_model_is_left_to_transformers():
    model = model_of("bloom")
    pieces, (notice,) = answer(model, static=True)
    assert pieces == answer(model)[0]
    assert "without a static cache or a CUDA graph: BloomForCausalLM" in notice


def test_attention_that_may_ignore_the_mask_is_left_to_transformers():
    model = model_of()
    model.config._attn_implementation_internal = "flash_attention_2"
    assert "flash_attention_2" in static_decoding.obstacle_to_static_cache(model)


def test_a_model_on_several_devices_is_left_to_transformers():
    model = model_of()
    model.model.layers[-1].to("meta")
    assert "several devices" in static_decoding.obstacle_to_static_cache(model)


def test_a_model_that_adds_to_its_cache_keeps_it():
    def add_layer(module, args, kwargs):
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        cache.layers[3:] = [transformers.cache_utils.DynamicLayer()]

    expected = answer(model := model_of())[0]
    model.register_forward_pre_hook(add_layer, with_kwargs=True)
    pieces, (notice,) = answer(model, static=True)
    assert pieces == expected
    assert "a cache of its own kind" in notice


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_runs_without_a_graph():
    model = model_of(device="cuda")
    model.lm_head.register_forward_hook(lambda module, x, out: out + 0 * out.sum().item())
    pieces, (notice,) = answer(model)
    assert pieces == answer(model, static=False)[0]
    assert "without a CUDA graph" in notice
    assert torch.cuda.get_sync_debug_mode() == 0
