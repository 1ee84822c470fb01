import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import nybble
from nybble.cli import main
from nybble.errors import ModelError
from nybble.models.quantize import folder as quantize_folder
from nybble.models.quantize.dequantize import dequantize_model
from nybble.nn import Linear4bit

from support import tiny_models
from support.numerics import assert_same_bits, relative_error, scales_by_value

# By whether it is int8. bitsandbytes rounds to 16 bits on the way, and so gets other int8 inputs.
STOCK_ERROR = {False: 0.015, True: 0.03}


@pytest.fixture
def here(tmp_path, monkeypatch, capsys):
    """A working directory with `model` and `text`."""
    monkeypatch.chdir(tmp_path)
    tiny_models.save(tiny_models.trained_looking(tiny_models.llama()), "model")
    Path("text").write_text(tiny_models.text(600))
    capsys.readouterr()
    return tmp_path


def quantize(*options, device="cpu"):
    return main(["quantize", "model", "out", "--device", str(device), *options])


def stock(folder, device):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={"": device})


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ("--calibration text", {"calibration": "text"}),
        ("--calibration-tokens 200", {"calibration_tokens": 200}),
        ("--method absmax --quant fp4", {"method": "absmax", "quant": "fp4"}),
        ("--no-calibration --no-nested", {"calibration": False, "compress_statistics": False}),
        (
            "--method search --calibration text --blocksize 32 --head nf4",
            {"method": "search", "calibration": "text", "blocksize": 32, "head": True},
        ),
        (
            "--calibration text --signed-scales --skip q_proj,1.mlp",
            {"calibration": "text", "signed_scales": True, "skip": ["q_proj", "1.mlp"]},
        ),
        ("--quant int8", {"quant": "int8"}),
        ("--quant int8 --calibration text", {"quant": "int8", "calibration": "text"}),
    ],
)
def test_stock_transformers_loads_the_folder(here, capsys, bnb, layer_device, options, keywords):
    assert quantize(*options.split(), device=layer_device) == 0
    text, progress = capsys.readouterr()
    ours, tokens = stock("model", "cpu").to(layer_device), tiny_models.tokens(layer_device)
    report = nybble.quantize_model(ours, **keywords)
    assert text == f"{report}\nwrote out\n"
    assert "100%" in progress
    assert sorted(os.listdir()) == ["model", "out", "text"]

    logits = ours(tokens).logits
    loaded, tokenizer, _ = nybble.load_model("out", device="cpu")
    assert tokenizer.chat_template == tiny_models.tokenizer().chat_template
    assert_same_bits(loaded.to(layer_device)(tokens).logits, logits)
    theirs = stock("out", layer_device)
    assert isinstance(
        theirs.get_submodule(report.quantized[0]), bnb.nn.Linear4bit | bnb.nn.Linear8bitLt
    )
    assert relative_error(theirs(tokens).logits, logits) < STOCK_ERROR["int8" in options]
    states = [x.weight.quant_state for x in loaded.modules() if isinstance(x, Linear4bit)]
    has_negative = any((scales_by_value(x, x.numel()) < 0).any() for x in states)
    assert has_negative == ("signed" in options)


def test_stock_kernels_for_one_token_take_negative_scales(here, bnb, layer_device):
    tiny_models.save(tiny_models.llama(hidden_size=256, intermediate_size=512).half(), "model")
    assert quantize("--signed-scales", "--no-calibration", device=layer_device) == 0
    ours, theirs = nybble.load_model("out", device="cpu").model, stock("out", layer_device)
    for length in 1, 12:
        tokens = tiny_models.tokens()[:1, :length]
        with torch.no_grad():
            logits = theirs(tokens.to(layer_device)).logits
            assert relative_error(logits, ours(tokens).logits) < 0.02


@pytest.mark.parametrize(
    ("build", "options", "is_stock"),
    [
        (tiny_models.gpt2, [], True),
        (tiny_models.experts, [], True),
        (tiny_models.experts, ["--experts", "nf4", "--head", "int8"], False),
        (lambda: tiny_models.llama(tie_word_embeddings=True), ["--embeddings", "int8"], False),
    ],
)
def test_other_architectures_from_shards_in_16_bits(
    here, bnb, layer_device, build, options, is_stock
):
    dense, tokens = build().bfloat16(), tiny_models.tokens()
    dense.save_pretrained("model", max_shard_size="100kB")
    Path("model/model.safetensors").unlink(missing_ok=True)
    assert quantize("--calibration", "text", *options, device=layer_device) == 0
    stored = safetensors.torch.load_file("out/model.safetensors")
    assert {x.dtype for key, x in stored.items() if "norm" in key or "ln_" in key} == {
        torch.bfloat16
    }
    logits = nybble.load_model("out", device="cpu").model(tokens).logits
    expected = transformers.AutoModelForCausalLM.from_pretrained("model").to(layer_device)
    kinds = dict(zip((option[2:] for option in options[::2]), options[1::2], strict=True))
    nybble.quantize_model(expected, calibration="text", **kinds)
    dequantize_model(expected.cpu(), torch.float32)
    ours = nybble.load_model("out", device="cpu").model
    dequantize_model(ours, torch.float32)
    for key, tensor in expected.state_dict().items():
        assert_same_bits(ours.state_dict()[key], tensor.float())
    # Each weight is the stored one, within NF4's error.
    for key, tensor in dense.state_dict().items():
        assert relative_error(ours.state_dict()[key], tensor) < 0.16, key
    # An int8 layer rounds its input too.
    assert relative_error(logits, ours(tokens).logits) < (0.02 if "int8" in options else 5e-4)
    assert ("quant_method" in Path("out/config.json").read_text()) == is_stock
    if is_stock:
        assert relative_error(stock("out", "cpu")(tokens).logits, logits) < 0.05
    assert (
        main(["generate", "out", "w1", "--max-new-tokens", "2", "--device", str(layer_device)]) == 0
    )


@pytest.mark.parametrize("settings", [{"load_in_4bit": True}, {"load_in_8bit": True}])
def test_a_folder_that_bitsandbytes_made_loads(here, bnb, settings):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        "model", device_map="cpu", quantization_config=transformers.BitsAndBytesConfig(**settings)
    )
    tokens = tiny_models.tokens()
    ours = nybble.load_model(tiny_models.save(theirs, "out"), device="cpu").model
    assert (
        relative_error(ours(tokens).logits, theirs(tokens).logits)
        < STOCK_ERROR["load_in_8bit" in settings]
    )


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        (".absmax", "lacks 'absmax'"),
        ("", "lacks their scales"),
        (".quant_map", "lacks 'quant_map'"),
    ],
)
def test_a_quantized_folder_that_lacks_scales(here, capsys, suffix, cause):
    quantize("--method", "absmax")
    file, key = Path("out/model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    tensors = safetensors.torch.load(file.read_bytes())
    kept = {name: x for name, x in tensors.items() if not name.startswith(key + (suffix or "."))}
    safetensors.torch.save_file(kept, file)
    assert main(["generate", "out", "w1", "--device", "cpu"]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert key in line
    assert cause in line


def test_the_report_warns_of_what_stock_bitsandbytes_cannot_do(here, capsys):
    assert quantize("--method", "absmax", "--blocksize", "128") == 0
    assert "blocks of 128 span rows of 64" in capsys.readouterr().out
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    falcon = transformers.FalconForCausalLM(transformers.FalconConfig(vocab_size=96, **sizes))
    assert nybble.quantize_model(falcon).needs_nybble == ("quantized FalconLinear layers",)


def test_generation_settings_are_kept_even_if_transformers_frowns(here):
    Path("model/generation_config.json").write_text('{"temperature": 0.3, "eos_token_id": [1, 7]}')
    assert quantize("--method", "absmax") == 0
    settings = nybble.load_model("out", device="cpu").model.generation_config
    assert (settings.temperature, settings.eos_token_id) == (0.3, [1, 7])


def test_an_existing_model_is_replaced_only_by_force(here, capsys):
    tiny_models.save(tiny_models.gpt2(), "out")
    assert quantize("--method", "absmax") == 1
    assert "--force" in capsys.readouterr().err
    for quant in "nf4", "int8":
        assert quantize("--method", "absmax", "--force", "--quant", quant) == 0
        assert json.loads(Path("out/nybble.json").read_text())["quant"] == quant
    assert len({file.stat().st_mode for file in Path("out").iterdir()}) == 1
    assert sorted(os.listdir()) == ["model", "out", "text"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("has_model", "other", "cause"),
    [
        (True, "README.md", "it holds README.md"),
        (True, "model-old.safetensors", "it holds model-old.safetensors"),
        (True, "checkpoint-5/model.safetensors", "it holds checkpoint-5"),
        (False, "llama/config.json", "it holds llama"),
        (False, "config.json", "it does not hold a model"),
    ],
)
def test_force_replaces_nothing_but_one_model(here, capsys, has_model, other, cause):
    if has_model:
        shutil.copytree("model", "out")
    Path("out", other).parent.mkdir(parents=True, exist_ok=True)
    Path("out", other).write_text("mine")
    before = contents("out")
    assert quantize("--method", "absmax", "--force") == 1
    assert cause in capsys.readouterr().err
    assert contents("out") == before


@pytest.mark.parametrize("out", ["real", "middle"])
def test_force_replaces_no_file_that_is_read_through_links(here, capsys, out):
    os.rename("model", "real")
    for links, folder in ("middle", "real"), ("model", "middle"):
        os.mkdir(links)
        for name in os.listdir(folder):
            Path(links, name).symlink_to(f"../{folder}/{name}")
    before = contents("model")
    assert main(["quantize", "model", out, "--force", "--method", "absmax"]) == 1
    assert "is in use" in capsys.readouterr().err
    assert contents("model") == before


def test_the_folder_holds_no_local_path(here):
    assert main(["quantize", str(here / "model"), "model/out", "--method", "absmax"]) == 0
    assert not [path for path, data in contents("model/out").items() if here.name.encode() in data]


def test_tensors_that_the_model_has_no_place_for(here, capsys):
    configure(num_hidden_layers=1)
    assert quantize("--method", "absmax") == 1
    assert (
        "holds 9 tensors that its LlamaForCausalLM has no place for: model.layers.1."
        in capsys.readouterr().err
    )
    assert quantize("--method", "absmax", "--drop-unused") == 0
    assert "7 layers in nf4" in capsys.readouterr().out
    configure(num_hidden_layers=2)
    assert quantize("--method", "absmax", "--force") == 0
    configure("out", num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"no place for: model\.layers\.1\."):
        nybble.load_model("out")
    assert len(nybble.load_model("out", drop_unused=True).model.model.layers) == 1


def test_a_part_that_transformers_skips_is_not_lost_in_silence(here, capsys, monkeypatch):
    patterns = [r"^mtp\.", "attn.mask", "mlp"]
    llama = transformers.LlamaForCausalLM
    monkeypatch.setattr(llama, "_keys_to_ignore_on_load_unexpected", patterns)
    tensors = safetensors.torch.load_file(file := "model/model.safetensors")
    more = {"mtp.fc.weight": torch.ones(4, 4), "model.attn.mask": torch.ones(4)}
    safetensors.torch.save_file({k: x.clone() for k, x in (tensors | more).items()}, file)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(llama.from_pretrained("model"), lora).save_pretrained("adapter")
    assert quantize("--method", "absmax") == main(["merge", "adapter", "out"]) == 1
    assert capsys.readouterr().err.count("no place for: mtp.fc.weight; ") == 2
    assert quantize("--method", "absmax", "--drop-unused") == 0
    assert nybble.load_model("model").report is not None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_the_old_folder_and_nothing_else(here, monkeypatch, number):
    def interrupted(*args, save=quantize_folder.save_model, **options):
        save(*args, **options)
        signal.raise_signal(number)

    monkeypatch.setattr(quantize_folder, "save_model", interrupted)
    old = contents(shutil.copytree("model", "out"))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        assert quantize("--method", "absmax", "--force") == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert (sorted(os.listdir()), contents("out")) == (["model", "out", "text"], old)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_write_that_fails_half_way_leaves_nothing(here, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        status = quantize("--method", "absmax")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("nybble: error: cannot write out")
    assert sorted(os.listdir()) == ["model", "text"]


def test_a_full_disk_that_shows_only_on_flushing(here, capsys, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert quantize("--method", "absmax") == 1
    assert "No space left" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["model", "text"]


def configure(folder="model", **entries):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


@pytest.mark.parametrize(
    ("prepare", "arguments", "cause"),
    [
        (None, "./nowhere out", "no model folder ./nowhere"),
        (lambda: Path("text").write_text("\n"), "model out --calibration text", "holds no text"),
        (None, "model out --calibration nothing", "No such file"),
        (None, "model out --skip mlp,nothing", "'nothing' matches no module"),
        (None, "model out --skip layers", "no layer to quantize"),
        (None, "model out --method absmax --signed-scales", "either sign"),
        (None, "model out --method gptq --no-calibration", "gptq needs"),
        (None, "model model --force", "is in use"),
        (None, "model . --force", "is in use"),
        (None, "model text --force", "is not a folder"),
        (None, "model text/out", "cannot write text/out"),
        (
            lambda: configure(quantization_config={"load_in_4bit": True}),
            "model out",
            "quantized already",
        ),
        (lambda: configure(model_type="vit"), "model out", "the checkpoint of model lacks"),
        (lambda: configure(model_type="unheard"), "model out", "does not recognize"),
        (lambda: configure(intermediate_size=128), "model out", "has shape (192, 64)"),
        (lambda: os.truncate("model/model.safetensors", 999), "model out", "cannot load model"),
        (lambda: [x.unlink() for x in Path("model").glob("tok*")], "model out", "tokenizer"),
    ],
)
def test_a_mistake_ends_in_one_line(here, capsys, prepare, arguments, cause):
    if prepare is not None:
        prepare()
    assert main(["quantize", *arguments.split(), "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert sorted(os.listdir()) == ["model", "text"]


OWN_CODE = """
import pathlib, transformers
pathlib.Path("it-ran").touch()
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_runs_only_on_request(here, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(here / "modules"))
    Path("model/own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    configure(model_type="own", auto_map=classes)
    for command in ["quantize", "model", "out"], ["eval", "model"], ["generate", "model", "w1"]:
        assert main(command) == 1
        assert "only with --trust-remote-code" in capsys.readouterr().err
    assert not os.path.exists("it-ran")
    assert quantize("--method", "absmax", "--trust-remote-code") == 0
    assert os.path.exists("it-ran")
    assert (
        nybble.load_model("out", device="cpu", trust_remote_code=True).model.config.model_type
        == "own"
    )
