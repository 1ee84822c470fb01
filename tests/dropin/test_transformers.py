import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.trainer_optimizer import _BITSANDBYTES_OPTIMIZERS

import nybble

from support import tiny_models
from support.consumers import QUANTS, kinds_of_layer, load
from support.numerics import relative_error
from support.processes import run_python

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def architecture(name):
    """Return the class that loads it, a model, and its inputs."""
    ids = {"input_ids": tiny_models.tokens()}
    if name == "decoder":
        return transformers.AutoModelForCausalLM, tiny_models.llama(), ids
    if name == "conv1d":
        return transformers.AutoModelForCausalLM, tiny_models.gpt2(), ids
    if name == "encoder":
        kind, config = (
            transformers.AutoModelForMaskedLM,
            transformers.BertConfig(vocab_size=96, **SMALL),
        )
    elif name == "encoder-decoder":
        kind, ids["decoder_input_ids"] = transformers.AutoModelForSeq2SeqLM, ids["input_ids"][:, :5]
        config = transformers.T5Config(
            vocab_size=96,
            d_model=64,
            d_kv=16,
            d_ff=128,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
        )
    else:
        kind, ids = (
            transformers.AutoModelForImageClassification,
            {"pixel_values": torch.randn(4, 3, 16, 16)},
        )
        config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=20, **SMALL)
    return kind, kind.from_config(config).eval(), ids


@pytest.mark.parametrize("quant", ["nested", "int8"])
@pytest.mark.parametrize("name", ["decoder", "conv1d", "encoder", "encoder-decoder", "vision"])
@torch.no_grad()
def test_a_model_loads_runs_saves_and_dequantizes(layer_device, tmp_path, name, quant):
    kind, dense, inputs = architecture(name)
    dense.save_pretrained(tmp_path / "float")
    expected = dense(**inputs).logits
    inputs = {key: value.to(layer_device) for key, value in inputs.items()}

    model = load(tmp_path / "float", layer_device, quant, kind)
    layer = nybble.nn.Linear8bitLt if quant == "int8" else nybble.nn.Linear4bit
    assert layer in kinds_of_layer(model)
    assert model.get_memory_footprint() < 0.75 * dense.get_memory_footprint()
    logits = model(**inputs).logits
    assert 1e-5 < relative_error(logits, expected) < (0.04 if quant == "int8" else 0.3)

    model.save_pretrained(tmp_path / "quantized")
    model = load(tmp_path / "quantized", layer_device, kind=kind)
    assert torch.equal(model(**inputs).logits, logits)

    model = model.dequantize()
    assert layer not in kinds_of_layer(model)
    assert relative_error(model(**inputs).logits, logits) < (0.03 if quant == "int8" else 3e-4)


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_generate_picks_the_likeliest_tokens(layer_device, llama_folder, quant):
    device_map = "auto" if layer_device.type == "cuda" or not torch.cuda.is_available() else "cpu"
    model = load(llama_folder, layer_device, quant, device_map=device_map)
    assert model.device.type == layer_device.type
    prompt = tiny_models.tokens(layer_device)
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6, do_sample=False
    )
    assert tokens.shape == (2, 18)
    with torch.no_grad():
        logits = model(tokens[:, :-1]).logits[:, 11:]
    chosen = logits.gather(-1, tokens[:, 12:, None])[..., 0]
    assert (logits.amax(dim=-1) - chosen).max() < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["nf4", "int8"])
@torch.no_grad()
def test_a_device_map_may_leave_layers_on_the_cpu(llama_folder, quant):
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0, "model.norm": 0}
    config = transformers.BitsAndBytesConfig(**QUANTS[quant], llm_int8_enable_fp32_cpu_offload=True)
    places |= {"model.layers.1": "cpu", "lm_head": "cpu"}
    model = load(llama_folder, "cuda", quantization_config=config, device_map=places)
    expected = load(llama_folder, "cpu")(tiny_models.tokens()).logits
    assert 1e-5 < relative_error(model(tiny_models.tokens("cuda")).logits, expected) < 0.2


@torch.no_grad()
def test_checkpoints_pass_both_ways_with_the_original(layer_device, tmp_path):
    tiny_models.llama().save_pretrained(tmp_path / "float")
    for quant in QUANTS:
        load(tmp_path / "float", layer_device, quant).save_pretrained(tmp_path / f"ours-{quant}")
    stand_in, *paths = os.environ["PYTHONPATH"].split(os.pathsep)
    assert "compat" in stand_in
    path = os.pathsep.join([str(Path(__file__).parents[1]), *paths])
    result = run_python("-m", "support.original_side", tmp_path, layer_device, PYTHONPATH=path)
    assert result.returncode == 0, result.stderr

    theirs = torch.load(tmp_path / "logits.pt")
    assert len(theirs) == 2 * len(QUANTS)
    for name, expected in theirs.items():
        logits = load(tmp_path / name, layer_device)(tiny_models.tokens(layer_device)).logits
        # Its int8 layer rounds input and output to float16, and so finds some other codes.
        assert relative_error(logits, expected) < (0.01 if "int8" in name else 2e-4), name
    for quant in ("nf4", "int8"):
        first, second = (
            load_file(tmp_path / f"{side}-{quant}/model.safetensors") for side in ("ours", "theirs")
        )
        assert first.keys() == second.keys()
        assert all((first[key] != second[key]).float().mean() < 1e-3 for key in first)


def trainer_for(folder, device, optimizer, output):
    rows = [{"input_ids": row, "labels": row} for row in tiny_models.tokens().repeat(4, 1)]
    arguments = transformers.TrainingArguments(
        *(str(output),),
        optim=optimizer,
        learning_rate=2e-3,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        per_device_train_batch_size=2,
        use_cpu=device.type == "cpu",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    return transformers.Trainer(load(folder, device), arguments, train_dataset=rows)


@pytest.mark.filterwarnings("ignore:paging has no effect")
@pytest.mark.parametrize("name", [item.value for item in _BITSANDBYTES_OPTIMIZERS])
def test_trainer_learns_and_resumes_with_each_optimizer(layer_device, tmp_path, name):
    # Wide enough for its largest tensors to be paged.
    folder = tiny_models.save(
        tiny_models.llama(intermediate_size=1600, num_hidden_layers=1), tmp_path / "llama"
    )
    trainer = trainer_for(folder, layer_device, name, tmp_path / "first")
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]

    optimizer, model = trainer.optimizer.optimizer, trainer.model.model
    assert isinstance(optimizer, nybble.optim.optimizer.Optimizer8bit)
    table, linear = (
        optimizer.state[layer.weight]["state1"]
        for layer in (model.embed_tokens, model.layers[0].mlp.up_proj)
    )
    assert table.dtype == torch.float32
    assert linear.dtype == (torch.uint8 if "8bit" in name else torch.float32)
    assert linear.device == layer_device  # paged state too, while there is room

    resumed = trainer_for(folder, layer_device, name, tmp_path / "second")
    resumed.train(resume_from_checkpoint=str(tmp_path / "first/checkpoint-3"))
    for ours, expected in zip(resumed.model.parameters(), trainer.model.parameters(), strict=True):
        # A GPU's attention and embedding gradients are not repeatable to the last bit.
        assert relative_error(ours, expected) <= (0 if layer_device.type == "cpu" else 5e-3)
