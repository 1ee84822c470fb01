"""Keeps `torch.nn.TransformerEncoderLayer` off its fused path once it holds a quantized layer.

That path reads the weights as floats, and never calls their layers. PyTorch leaves it for an
encoder layer that has hooks.
"""

from typing import Any

import torch
from torch import Tensor, nn

from nybble.nn.quantized_layer import QuantizedLayer


def _pad(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A `TransformerEncoder` turns padded input into a nested tensor, for the fused path's sake."""
    if not args or not args[0].is_nested:
        return None
    lengths = [len(sequence) for sequence in args[0].unbind()]
    padded = args[0].to_padded_tensor(0.0)
    mask: Any = torch.arange(padded.shape[1]) >= torch.tensor(lengths)[:, None]
    mask = mask.to(padded.device)
    mask.nested_lengths = lengths
    return (padded, *args[1:]), kwargs | {"src_key_padding_mask": mask}


def _nest(layer: nn.Module, args: Any, kwargs: dict[str, Any], out: Tensor) -> Tensor:
    lengths = getattr(kwargs.get("src_key_padding_mask"), "nested_lengths", None)
    if lengths is None:
        return out
    return torch.nested.as_nested_tensor([row[:n] for row, n in zip(out, lengths, strict=True)])


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not (isinstance(parent, nn.TransformerEncoderLayer) and isinstance(child, QuantizedLayer)):
        return
    if _pad not in parent._forward_pre_hooks.values():
        parent.register_forward_pre_hook(_pad, with_kwargs=True)
        parent.register_forward_hook(_nest, with_kwargs=True)


nn.modules.module.register_module_module_registration_hook(_on_new_child)
