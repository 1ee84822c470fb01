"""Letting llama.cpp quantize a Llama with a tied head. The files have no tokenizer.

It needs `llama-cpp-python`. Build that for this machine:
`pip install --no-binary llama-cpp-python llama-cpp-python`.
"""

import ctypes
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn

import harness

# From transformers' names of a block's weights to GGUF's.
_NAMES = {
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
}


def modules_of(model: Any) -> dict[str, Any]:
    """By the names of their weights in the file."""
    modules = {"token_embd": model.model.embed_tokens, "output_norm": model.model.norm}
    for index, block in enumerate(model.model.layers):
        modules |= {f"blk.{index}.{new}": block.get_submodule(old) for old, new in _NAMES.items()}
    return {f"{name}.weight": module for name, module in modules.items()}


@torch.no_grad()
def importance_matrix(model: Any, windows: Tensor) -> dict[str, Tensor]:
    """Return the mean square of each linear layer's inputs, as `llama-imatrix` measures it."""
    layers = {x: name for name, x in modules_of(model).items() if isinstance(x, nn.Linear)}
    squares = {name: torch.zeros(layer.in_features) for layer, name in layers.items()}

    def add(layer: Any, args: Any) -> None:
        squares[layers[layer]] += args[0].float().square().sum((0, 1)).cpu() / windows.numel()

    hooks = [layer.register_forward_pre_hook(add) for layer in layers]
    for window in windows:
        model.model(window[None].to(model.device))
    for hook in hooks:
        hook.remove()
    return squares


def write(model: Any, kind: str, path: Path, importance: dict[str, Tensor] | None = None) -> None:
    """`kind` is a name such as Q4_K_M."""
    _write_floats(model, floats := path.with_suffix(".f16"))
    llama = harness.peer("llama_cpp")
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if importance:
        entry, values = llama.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
        entries = [
            entry(name.encode(), ctypes.cast(squares.data_ptr(), values), len(squares))
            for name, squares in importance.items()
        ]
        settings.imatrix = (entry * (len(entries) + 1))(*entries)  # an empty one ends the list
    if llama.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(settings)):
        raise RuntimeError("llama.cpp could not quantize the model")
    floats.unlink()


def _write_floats(model: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, module in modules_of(model).items():
        weight = module.weight.detach().cpu()
        writer.add_tensor(name, (weight.float() if weight.dim() == 1 else weight.half()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def read_into(model: Any, path: Path) -> Any:
    """Give a float model the weights of a file from `write`, and return it."""
    modules = modules_of(model)
    for tensor in gguf.GGUFReader(path).tensors:
        modules[tensor.name].weight.copy_(
            torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        )
    return model
