"""Each test imports its own tool, so that it needs no other."""

import copy
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

import nybble

from support import consumers, tiny_models
from support.numerics import relative_error
from support.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore")
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


def losses_of(optimizer, loss_of, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of())
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_trl_fine_tunes(layer_device, llama_folder, quant):
    import datasets
    import trl

    tokenizer = tiny_models.tokenizer(chat=False)
    tokenizer.eos_token = tokenizer.pad_token = "<eos>"
    trainer = trl.SFTTrainer(
        consumers.load(llama_folder, layer_device, quant),
        trl.SFTConfig(
            "out",
            max_steps=8,
            learning_rate=3e-3,
            logging_steps=1,
            optim="paged_adamw_8bit",
            bf16=False,
            use_cpu=layer_device.type == "cpu",
            report_to=[],
        ),
        train_dataset=datasets.Dataset.from_dict({"text": [tiny_models.text(12)] * 8}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(**LORA, task_type="CAUSAL_LM"),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.7 * losses[0]


def test_sentence_transformers_encodes(layer_device):
    from sentence_transformers import SentenceTransformer

    config = transformers.BertConfig(
        vocab_size=len(tiny_models.WORDS),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=128,
    )
    transformers.BertModel(config).save_pretrained("bert")
    tokenizer = tiny_models.tokenizer(chat=False)
    tokenizer.pad_token = "<eos>"
    tokenizer.save_pretrained("bert")
    texts = [tiny_models.text(5), tiny_models.text(9)]
    options = {"quantization_config": transformers.BitsAndBytesConfig(**NF4)}
    dense = SentenceTransformer("bert", device=str(layer_device))
    model = SentenceTransformer("bert", device=str(layer_device), model_kwargs=options)
    assert nybble.nn.Linear4bit in consumers.kinds_of_layer(model)
    found, expected = (item.encode(texts, convert_to_tensor=True) for item in (model, dense))
    assert 1e-5 < relative_error(found, expected) < 0.02


@pytest.mark.parametrize("name", ["bnbadamw8bit", "bnblion8bit", "bnbsgd8bit", "bnbademamix8bit"])
def test_timm_trains_with_an_optimizer_by_name(layer_device, name):
    pytest.importorskip("torchvision")  # its build must be that of PyTorch, so it is not installed
    import timm.optim

    model = timm.create_model("test_vit", num_classes=4, img_size=32).to(layer_device)
    with mock.patch("timm.optim._optim_factory.torch", wraps=torch) as seen_by_timm:
        seen_by_timm.cuda = mock.Mock()  # it insists on a GPU
        optimizer = timm.optim.create_optimizer_v2(model, name, lr=1e-2 if "sgd" in name else 3e-4)
    images, labels = (
        torch.randn(4, 3, 32, 32, device=layer_device),
        torch.arange(4).to(layer_device),
    )
    losses = losses_of(
        optimizer, lambda: torch.nn.functional.cross_entropy(model(images), labels), 12
    )
    assert isinstance(optimizer, nybble.optim.optimizer.Optimizer8bit)
    assert losses[-1] < 0.7 * losses[0]


def test_lm_eval_scores_a_continuation(layer_device, llama_folder):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    consumers.load(llama_folder, layer_device, "nf4").save_pretrained("nf4")
    judge = HFLM(
        "nf4", tokenizer=llama_folder, device=str(layer_device), dtype="float32", prefix_token_id=1
    )
    assert nybble.nn.Linear4bit in consumers.kinds_of_layer(judge.model)
    [(score, _)] = judge.loglikelihood([Instance("loglikelihood", {}, ("w0 w1", " w2"), 0)])
    logits = judge.model(torch.tensor([[4, 5]], device=layer_device)).logits
    assert score == pytest.approx(logits[0, -1].log_softmax(0)[6].item(), abs=1e-3)


def test_galore_trains_and_resumes(layer_device, monkeypatch):
    from galore_torch import GaLoreAdamW8bit

    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)  # it calls this at each step

    def start(layer):
        group = {"rank": 32, "update_proj_gap": 50, "scale": 1.0, "proj_type": "std"}
        optimizer = GaLoreAdamW8bit([{"params": [layer.weight]} | group], lr=1e-2)
        return optimizer, lambda: layer(x).square().mean()

    layer, x = (
        torch.nn.Linear(256, 256, False).to(layer_device),
        torch.randn(16, 256).to(layer_device),
    )
    optimizer, loss_of = start(layer)
    losses = losses_of(optimizer, loss_of, 10)
    assert losses[-1] < 0.5 * losses[0]
    resumed, resumed_loss_of = start(copy.deepcopy(layer))
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert losses_of(resumed, resumed_loss_of, 3) == losses_of(optimizer, loss_of, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nf4", "fp4-dq", "int8"])
def test_lightnings_precision_plugin_quantizes_and_reloads(mode):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import BitsandbytesPrecision

    def make():
        return torch.nn.Sequential(torch.nn.Linear(256, 64))

    fabric = Fabric(
        accelerator="cuda", devices=1, plugins=BitsandbytesPrecision(mode, torch.float16)
    )
    first, second, x = make(), make(), torch.randn(3, 256)
    limit = 0.02 if mode == "int8" else 0.2
    model = fabric.setup_module(copy.deepcopy(first))
    assert model.module[0].weight.element_size() == 1
    assert relative_error(model(x.cuda()).cpu(), first(x)) < limit
    model.module.load_state_dict(second.state_dict())
    assert relative_error(model(x.cuda()).cpu(), second(x)) < limit


def test_axolotls_lora_kernels_train_as_peft_does(layer_device, llama_folder, monkeypatch):
    if layer_device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("beside a GPU, the C library takes only its addresses")
    from axolotl.kernels import lora, quantize

    if layer_device.type == "cpu":
        monkeypatch.setattr(quantize, "_stream", lambda index: None)  # it asks CUDA for one
    config = transformers.BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=torch.float32)
    model = consumers.load(llama_folder, layer_device, quantization_config=config)
    peft.inject_adapter_in_model(peft.LoraConfig(**LORA, init_lora_weights=False), model)
    mlp, x = model.model.layers[0].mlp, torch.randn(2, 8, 256, device=layer_device)
    trained = [param for param in mlp.parameters() if param.requires_grad]

    def result_and_gradients(forward):
        out = forward(mlp, leaf := x.clone().requires_grad_())
        return out, *torch.autograd.grad(out.square().sum(), [leaf, *trained])

    def fused(mlp, x):
        if x.is_cuda:
            return lora.apply_lora_mlp_swiglu(mlp, x, inplace=False)
        # Its SwiGLU needs a GPU.
        gate, up = (lora.apply_lora_linear(part, x) for part in (mlp.gate_proj, mlp.up_proj))
        return lora.apply_lora_linear(mlp.down_proj, mlp.act_fn(gate) * up)

    for pair in zip(*map(result_and_gradients, (fused, type(mlp).forward)), strict=True):
        assert relative_error(*pair) < 2e-3
    optimizer = nybble.optim.AdamW8bit(trained, lr=1e-3)
    losses = losses_of(optimizer, lambda: fused(mlp, x).square().mean(), 4)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize(
    "uses_triton", ["1", pytest.param("0", marks=pytest.mark.gpu)], ids=["default", "c library"]
)
def test_unsloth_fine_tunes_and_generates(llama_folder, uses_triton):
    # It patches the libraries that it finds, so it gets a process of its own.
    script = Path(__file__).with_name("with_unsloth.py")
    result = run_python(
        script, llama_folder, UNSLOTH_BNB_TRITON=uses_triton, UNSLOTH_CPU_LOAD_IN_4BIT="1"
    )
    assert result.returncode == 0, result.stdout + result.stderr
