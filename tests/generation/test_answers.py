"""`generate`, `stream` and `accelerate`, held against transformers' own loop."""

import copy
import threading
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers

import nybble
from nybble.errors import ModelError
from nybble.generation.native_decoder import NativeDecoder
from nybble.generation.pieces import Answer

from support import tiny_models
from support.families import model_of

PROMPTS = ["w1 w2 w3 w4 w5 w6 w7", "w9", "w20 w21 w22"]
TOKENIZER = tiny_models.tokenizer()


def test_a_model_is_left_alone_where_the_decoder_is_no_faster():
    with nybble.use_backend("reference"):
        report = nybble.accelerate(model := model_of())
    assert "the decoder is no faster on the reference backend" in str(report)
    assert "generate" not in vars(model)


def byte_tokenizer():
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([""], vocab_size=256, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)


def padded(device):
    ids = torch.randint(4, 96, (3, 7), device=device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids).triu()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"eos_token_id": list(range(4, 16)), "pad_token_id": 0, "min_new_tokens": 2},
        {"eos_token_id": list(range(4, 30))},
        {"do_sample": True, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.02},
        {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[5], [6, 7]]},
        {"stop_strings": list("1234ABCDEFGH"), "tokenizer": byte_tokenizer(), "eos_token_id": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_an_accelerated_generate_gives_the_same_tokens(layer_device, options):
    model, inputs, results = model_of(device=layer_device), padded(layer_device), []
    for _ in range(2):
        torch.manual_seed(1)
        streamer = mock.Mock()
        tokens = model.generate(**inputs, streamer=streamer, **{"max_new_tokens": 12} | options)
        streamed = [[item.tolist() for item in call.args] for call in streamer.method_calls]
        results.append((tokens.tolist(), streamed))
        assert nybble.accelerate(model).changed == ("generate",)  # a fallback would warn
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"return_dict_in_generate": True}, "returns only tokens"),
        ({"position_ids": torch.arange(7)[None] * 2}, "does not take position_ids"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1, 1]] * 3)}, "only on the left"),
    ],
)
def test_other_options_go_to_transformers(options, cause):
    model, options = model_of(), padded("cpu") | options | {"max_new_tokens": 3}
    expected = model.generate(**options)
    nybble.accelerate(model)
    with pytest.warns(RuntimeWarning, match=cause):
        found = model.generate(**options)
    assert torch.equal(getattr(found, "sequences", found), getattr(expected, "sequences", expected))


def test_a_model_that_sees_leaves_only_images_to_transformers(layer_device):
    model, ids = model_of("gemma3", layer_device), padded(layer_device)["input_ids"][:1]
    text = {"input_ids": ids, "token_type_ids": torch.zeros_like(ids), "max_new_tokens": 9}
    shown = ids.index_fill(1, torch.arange(1, 5, device=layer_device), 3)
    image = text | {"input_ids": shown, "token_type_ids": (shown == 3).long()}
    image["pixel_values"] = torch.randn(1, 3, 32, 32).to(layer_device)
    expected = [model.generate(**inputs).tolist() for inputs in (text, image)]
    assert nybble.accelerate(model).changed == ("generate",)
    assert model.generate(**text).tolist() == expected[0]  # a fallback would warn
    with pytest.warns(RuntimeWarning, match="does not take (pixel_values|token_type_ids)"):
        assert model.generate(**image).tolist() == expected[1]
    with pytest.raises(ModelError, match="the model's context is 128"):
        nybble.generate(model, TOKENIZER, "w1 " * 126)


def test_pipelines_adapters_and_copies_use_the_decoder_until_it_is_undone():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(model_of(), lora).eval()
    pipeline = transformers.pipeline("text-generation", model, tokenizer=TOKENIZER, device="cpu")
    options = {"max_new_tokens": 5, "do_sample": False}
    expected, report = pipeline("w1 w2", **options), nybble.accelerate(model)
    real = NativeDecoder.step
    with mock.patch.object(NativeDecoder, "step", autospec=True, side_effect=real) as step:
        assert pipeline("w1 w2", **options) == expected
        assert step.call_count == 4
        twin = copy.deepcopy(model)
        report.undo()
        assert pipeline("w1 w2", **options) == expected
        assert step.call_count == 4
        twin.generate(**padded("cpu"), **options)
        assert step.call_args.args[0]._model is twin.get_base_model()


def test_an_unknown_model_is_left_to_transformers():
    model, notices = tiny_models.gpt2(), []
    assert "does not know GPT2LMHeadModel" in str(nybble.accelerate(model))
    found = nybble.generate(model, TOKENIZER, PROMPTS, max_new_tokens=4, on_notice=notices.append)
    assert found == [by_transformers(model, prompt, 4) for prompt in PROMPTS]
    assert len(notices) == 1


def by_transformers(model, prompt, count, **options):
    ids = TOKENIZER(f"user {prompt} assistant", return_tensors="pt").input_ids.to(model.device)
    tokens = model.generate(ids, attention_mask=ids > -1, max_new_tokens=count, **options)
    new = tokens[0, ids.shape[1] :].tolist()
    return TOKENIZER.decode(
        new[:-1] if new[-1] == model.generation_config.eos_token_id else new, True
    )


def test_prompts_of_unequal_lengths_get_their_own_answers(layer_device):
    model = model_of("mistral", layer_device)
    model.generation_config.repetition_penalty = 1.4
    expected = [by_transformers(model, prompt, 16) for prompt in PROMPTS]
    assert nybble.generate(model, TOKENIZER, PROMPTS, max_new_tokens=16) == expected
    conversation = [{"role": "user", "content": PROMPTS[0]}]
    assert nybble.generate(model, TOKENIZER, conversation, max_new_tokens=16) == expected[0]

    stop = expected[0][17:26]
    found = nybble.generate(model, TOKENIZER, PROMPTS, max_new_tokens=16, stop=stop)
    assert found == [answer.partition(stop)[0] for answer in expected]


def test_a_seed_repeats_and_leaves_the_random_state_alone(layer_device):
    model, state = model_of(device=layer_device), torch.get_rng_state()
    options = {"temperature": 1.5, "top_p": 0.9}
    first, other = (
        nybble.generate(model, TOKENIZER, "w1", max_new_tokens=9, seed=seed, **options)
        for seed in (3, 4)
    )
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(3)
    assert other != first == by_transformers(model, "w1", 9, do_sample=True, **options)


def test_a_cache_serves_the_next_turn_even_after_an_answer_was_cut_short(layer_device):
    model, cache, threads = model_of(device=layer_device), nybble.Cache(), threading.active_count()
    pieces = nybble.stream(model, TOKENIZER, "w1 w2", max_new_tokens=100, cache=cache)
    start = "".join(next(pieces).text for _ in range(3))
    pieces.close()
    assert threading.active_count() == threads
    assert len(cache.tokens[0]) >= 6
    longer = f"w1 w2 assistant {start} w7"
    found = nybble.generate(model, TOKENIZER, longer, max_new_tokens=8, cache=cache)
    assert found == by_transformers(model, longer, 8)


def test_a_character_of_several_tokens_comes_whole():
    tokenizer = byte_tokenizer()
    answer = Answer(tokenizer, [], ["ñx", "end"])
    pieces = [answer.add(token) for token in tokenizer("añ 日 en end more").input_ids]
    assert [piece for piece in pieces if piece] == ["a", "ñ ", "日", " ", "en "]
    assert answer.is_done


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("w1 " * 126, {}, "128 tokens, but the model's context is 128"),
        ([], {}, "no prompt"),
        ({"role": "user", "content": "w1"}, {}, "a single message"),
        ("w1", {"cache": True}, "must be a nybble.Cache"),
        ("w1", {"temperature": -1}, "temperature"),
        ("w1", {"top_p": 90}, "top_p"),
        ("w1", {"max_new_tokens": 0}, "max_new_tokens"),
        ("w1", {"stop": ""}, "empty"),
    ],
)
def test_bad_input_is_refused_before_any_work(prompt, options, cause):
    with pytest.raises((ModelError, TypeError, ValueError), match=cause):
        nybble.stream(model_of(), TOKENIZER, prompt, **options)


def test_a_cache_that_does_not_fit_is_refused(layer_device):
    model = model_of("mistral", layer_device, max_position_embeddings=1 << 40)
    with pytest.raises(ModelError, match=r"a cache for 1 x \d+ tokens takes [\d.]+ GB"):
        nybble.generate(model, TOKENIZER, "w1", max_new_tokens=1 << 34)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            alora_invocation_tokens=[6, 7],
            init_lora_weights=False,
        ),
    ],
    ids=["prompt", "prefix", "activated"],
)
def test_an_adapter_that_needs_its_wrapper_keeps_it(config):
    model, tokenizer = peft.get_peft_model(model_of(), config).eval(), tiny_models.tokenizer(False)
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 6}
    expected = model.generate(**inputs)
    with model.disable_adapter():
        assert not torch.equal(model.generate(**inputs), expected)
    with pytest.warns(UserWarning, match="transformers' own layers"):
        answer = nybble.generate(model, tokenizer, "w1 w2 w3", max_new_tokens=6)
    assert answer == tokenizer.decode(expected[0, 3:], skip_special_tokens=True)
    nybble.accelerate(model)
    with pytest.warns(RuntimeWarning, match="transformers' own layers"):
        assert torch.equal(model.generate(**inputs), expected)


def test_token_healing_goes_to_transformers():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "!", "pad_token": "#"})
    options = {"input_ids": torch.tensor([[40, 41]]), "tokenizer": tokenizer, "max_new_tokens": 3}
    expected = (model := model_of(vocab_size=256)).generate(**options, token_healing=True)
    nybble.accelerate(model)
    with pytest.warns(RuntimeWarning, match="token healing"):
        assert torch.equal(model.generate(**options, token_healing=True), expected)


def test_earlier_calls_leave_no_trace():
    """Warnings are errors, so these calls do not fall back."""
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = model_of(rope_parameters=rope, max_position_embeddings=16)
    expected = model.generate(ids := torch.tensor([[4, 5, 6, 7]]), max_new_tokens=10)
    nybble.accelerate(model)
    with torch.no_grad():
        model(torch.arange(4, 60)[None], output_hidden_states=True)
    found = model.generate(ids.int(), max_new_tokens=10)
    assert found.dtype == torch.int64
    assert torch.equal(found, expected)


def test_a_prompt_near_the_end_of_the_context_cuts_no_other_answer():
    model, prompts = model_of(), ["w1", "w2 " * 120, "w3 w4"]
    alone = [nybble.generate(model, TOKENIZER, x, max_new_tokens=20) for x in prompts]
    assert nybble.generate(model, TOKENIZER, prompts, max_new_tokens=20) == alone
    assert len(alone[1].split()) <= 6 < len(alone[0].split())


def test_a_stream_is_apart_from_its_caller():
    model, cache, options = model_of(), nybble.Cache(), {"temperature": 1.0, "seed": 1}
    expected = nybble.generate(model, TOKENIZER, "w1", max_new_tokens=100, **options)
    left = nybble.stream(model, TOKENIZER, "w1", max_new_tokens=100, cache=cache, **options)
    first = next(left).text
    torch.rand(1000)
    other = nybble.generate(model, TOKENIZER, "w5 w6", max_new_tokens=20, cache=cache)
    assert other == nybble.generate(model, TOKENIZER, "w5 w6", max_new_tokens=20)
    assert first + "".join(piece.text for piece in left) == expected
