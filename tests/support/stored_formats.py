"""What reads each checkpoint in `tests/fixtures`. Run as a module, this writes those missing.

A checkpoint that has been committed is never written again: later versions must load it as it is.
"""

from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import nybble
from nybble import optim
from nybble.nn import Embedding8bit, EmbeddingNF4, Linear8bitLt, LinearFP4, LinearNF4

from support import tiny_models
from support.layers import run
from support.training import make_params, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
LAYERS = {
    "nf4": lambda: LinearNF4(96, 40, compress_statistics=False),
    "nf4-nested": lambda: LinearNF4(96, 40),
    "fp4-nested-bfloat16": lambda: LinearFP4(96, 40, quant_storage=torch.bfloat16, blocksize=128),
    "nf4-embedding": lambda: EmbeddingNF4(40, 96),
    "int8": lambda: Linear8bitLt(96, 40, has_fp16_weights=False, threshold=0.9),
    "int8-embedding": lambda: Embedding8bit(40, 96),
}
OPTIMIZERS = {
    "adamw-blockwise": lambda params: optim.AdamW8bit(params, min_8bit_size=100),
    "ademamix-blockwise": lambda params: optim.AdEMAMix8bit(params, min_8bit_size=100),
    "lamb-per-tensor": lambda params: optim.LAMB8bit(
        params, min_8bit_size=100, block_wise=False, percentile_clipping=5
    ),
    "sgd-float": lambda params: optim.SGD32bit(params, 1e-3, 0.9),
}
SHAPES = [(9, 65), (7,)]
STEPS = 3  # before the checkpoint, and after it
TOKENS = torch.tensor([[4, 17, 90, 5]])


def _write_layer(name, path):
    model = nn.Sequential(LAYERS[name]()).cpu()
    safetensors.torch.save_file(model.state_dict() | {"output": run(model).detach()}, path)


def _write_optimizer(name, path):
    optimizer = OPTIMIZERS[name](make_params(shapes=SHAPES))
    optimizer.param_groups[0]["lr"] = 0.05
    train(optimizer, STEPS)
    resumed = OPTIMIZERS[name](make_params(shapes=SHAPES))
    resumed.load_state_dict(saved := optimizer.state_dict())
    torch.save({"optimizer": saved, "resumed": train(resumed, STEPS, STEPS).float()}, path)


def _write_folder(_, path):
    model = tiny_models.llama(hidden_size=32, intermediate_size=64, num_hidden_layers=1)
    nybble.quantize_model(model, "nf4", method="search", embeddings="int8", head="nf4")
    tiny_models.save(model, path)
    safetensors.torch.save_file(
        {"logits": model(TOKENS).logits.detach()}, f"{path}-logits.safetensors"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    kinds = [
        *((_write_layer, name, ".safetensors") for name in LAYERS),
        *((_write_optimizer, name, ".pt") for name in OPTIMIZERS),
        (_write_folder, "llama", ""),
    ]
    with nybble.use_backend("reference"):
        for write, name, suffix in kinds:
            if not (path := FIXTURES / f"{name}{suffix}").exists():
                write(name, path)
