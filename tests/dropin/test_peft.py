import peft
import pytest
import torch

import nybble

from support import tiny_models
from support.consumers import kinds_of_layer, load
from support.numerics import relative_error


def adapted(folder, device, quant, checkpointing=False, **lora):
    model = peft.prepare_model_for_kbit_training(
        load(folder, device, quant),
        checkpointing,
        {"use_reentrant": checkpointing == "reentrant"} if checkpointing else None,
    )
    torch.manual_seed(1)
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", **lora)
    return peft.get_peft_model(model, config).train()


def loss_of(model):
    tokens = tiny_models.tokens(model.device)
    return model(tokens, labels=tokens, use_cache=False).loss


@pytest.mark.filterwarnings("ignore:Merge lora module")
@pytest.mark.parametrize("quant", ["nested", "int8"])
@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_trains_saves_and_merges(layer_device, llama_folder, tmp_path, quant, dora):
    model = adapted(llama_folder, layer_device, quant, True, use_dora=dora)
    assert type(model.model.model.layers[0].mlp.up_proj).__module__ == "peft.tuners.lora.bnb"
    optimizer = nybble.optim.AdamW8bit(model.parameters(), lr=5e-3, min_8bit_size=0)
    first = loss_of(model).item()
    for _ in range(15):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    with torch.no_grad():
        last = loss_of(model.eval()).item()
        assert last < first - 0.5

        model.save_pretrained(tmp_path / "adapter")
        reloaded = peft.PeftModel.from_pretrained(
            load(llama_folder, layer_device, quant), tmp_path / "adapter"
        )
        assert loss_of(reloaded).item() == pytest.approx(last, rel=1e-5)

        merged = reloaded.merge_and_unload()
        layer = nybble.nn.Linear8bitLt if quant == "int8" else nybble.nn.Linear4bit
        assert kinds_of_layer(merged) == {layer, torch.nn.Linear}
        assert abs(loss_of(merged).item() - last) < 0.1 * (first - last)
        merged.save_pretrained(tmp_path / "merged")
        assert loss_of(load(tmp_path / "merged", layer_device)) == loss_of(merged)


@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_gradient_checkpointing_and_autocast_keep_the_gradients(layer_device, llama_folder, quant):
    def gradients(checkpointing, autocast=False):
        model = adapted(
            llama_folder,
            layer_device,
            quant,
            checkpointing,
            init_lora_weights=False,
            lora_dropout=0.0,
        )
        with torch.autocast(layer_device.type, torch.bfloat16, enabled=autocast):
            loss = loss_of(model)
        loss.backward()
        return torch.cat([item.grad.flatten() for item in model.parameters() if item.requires_grad])

    expected = gradients(False)
    for checkpointing in (True, "reentrant"):
        assert relative_error(gradients(checkpointing), expected) < 1e-5
    assert 1e-4 < relative_error(gradients(True, autocast=True), expected) < 0.1


def test_lora_plus_knows_the_8bit_optimizers(llama_folder):
    import bitsandbytes
    from peft.optimizers import create_loraplus_optimizer

    model = adapted(llama_folder, "cpu", "nf4")
    optimizer = create_loraplus_optimizer(
        model, bitsandbytes.optim.Adam8bit, lr=1e-3, loraplus_lr_ratio=4
    )
    first = loss_of(model)
    first.backward()
    optimizer.step()
    assert loss_of(model) < first
