import accelerate
import pytest
import torch
from accelerate.utils import BnbQuantizationConfig, load_and_quantize_model

import nybble

from support import tiny_models
from support.consumers import kinds_of_layer
from support.numerics import relative_error


@pytest.mark.parametrize("bits", [4, 8])
@torch.no_grad()
def test_the_quantized_loader_fills_an_empty_model(layer_device, tmp_path, bits):
    dense = tiny_models.llama()
    torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
    with accelerate.init_empty_weights():
        empty = tiny_models.llama()
    config = BnbQuantizationConfig(**{f"load_in_{bits}bit": True}, torch_dtype=torch.float32)
    # The string "cpu" would ask for offloading.
    place = {"": 0 if layer_device.type == "cuda" else layer_device}
    model = load_and_quantize_model(empty, config, str(tmp_path), place)
    layer = nybble.nn.Linear4bit if bits == 4 else nybble.nn.Linear8bitLt
    assert layer in kinds_of_layer(model)
    logits, expected = (
        model(tiny_models.tokens(layer_device)).logits,
        dense(tiny_models.tokens()).logits,
    )
    assert model.model.layers[0].mlp.up_proj.weight.element_size() == 1
    assert 1e-5 < relative_error(logits, expected) < (0.3 if bits == 4 else 0.04)
