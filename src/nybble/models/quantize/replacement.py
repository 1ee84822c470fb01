"""Putting quantized weights into a model."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.selection import Target, is_scaled_embedding
from nybble.nn import parametrize, tied
from nybble.nn.embedding4bit import Embedding4bit
from nybble.nn.embedding8bit import Embedding8bit
from nybble.nn.int8params import Int8Params
from nybble.nn.linear4bit import Linear4bit
from nybble.nn.linear8bit import Linear8bitLt
from nybble.nn.quantized_layer import QuantizedLayer


def shape_of(weight: Any) -> torch.Size:
    """Return the shape of the floats that a `Params4bit` or an `Int8Params` stands for."""
    return weight.shape if isinstance(weight, Int8Params) else weight.quant_state.shape


def linear_around(
    weight: Any, bias: nn.Parameter | None, recipe: Recipe, is_tied: bool = False
) -> nn.Module:
    layer: QuantizedLayer
    rows, columns = shape_of(weight)
    if isinstance(weight, Int8Params):
        layer = (tied.TiedLinear8bit if is_tied else Linear8bitLt)(
            columns, rows, False, False, float(recipe.threshold), device="meta"
        )
    else:
        layer = (tied.TiedLinear4bit if is_tied else Linear4bit)(
            columns, rows, False, recipe.compute_dtype, quant_storage=weight.dtype, device="meta"
        )
    layer.weight = weight
    layer.register_parameter("bias", bias)
    layer._claim_weight()
    return layer


def _embedding_around(weight: Any, old: nn.Embedding, is_tied: bool) -> nn.Module:
    cls: Any = tied.TiedEmbedding4bit if is_tied else Embedding4bit
    if isinstance(weight, Int8Params):
        cls = tied.TiedEmbedding8bit if is_tied else Embedding8bit
    layer = cls(*shape_of(weight), dtype=old.weight.dtype, device="meta")
    layer.weight, layer.padding_idx = weight, old.padding_idx
    layer._buffers, layer._non_persistent_buffers_set = (
        old._buffers,
        old._non_persistent_buffers_set,
    )
    layer._claim_weight()
    return layer


def _scale_embeddings(layer: Any, args: Any, rows: Tensor) -> Tensor:
    scale = layer.embed_scale
    return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)


class LayerReplacer:
    """Puts new layers wherever the old ones stand, with their hooks, mode and attributes."""

    _KEPT = (
        "training",
        "_forward_hooks",
        "_forward_hooks_with_kwargs",
        "_forward_hooks_always_called",
        "_forward_pre_hooks",
        "_forward_pre_hooks_with_kwargs",
        "_backward_hooks",
        "_backward_pre_hooks",
        "_is_full_backward_hook",
    )

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._places: dict[int, list[tuple[nn.Module, str]]] = {}
        for parent in model.modules():
            for name, child in parent._modules.items():
                self._places.setdefault(id(child), []).append((parent, name))

    def install(self, holders: list[Target], weight: Any, recipe: Recipe) -> None:
        """Give the quantized `weight` to all that held one float parameter."""
        holders = sorted(holders, key=lambda target: target.kind != "embeddings")
        for target in holders:
            old = target.module
            is_tied = holders[0].kind == "embeddings" and target is not holders[0]
            if target.kind == "embeddings":
                new = _embedding_around(weight, old, is_tied)
                if is_scaled_embedding(old):
                    old.register_forward_hook(_scale_embeddings, prepend=True)
                self.replace(old, new)
            elif target.kind in ("linear", "head"):
                new = linear_around(weight, old.bias, recipe, is_tied)
                vars(new)["source_cls"] = type(old)  # as transformers records it
                self.replace(old, new)
            else:
                self._parametrize(target, weight, recipe)

    def _parametrize(self, target: Target, weight: Any, recipe: Recipe) -> None:
        module, dtype, lazy = target.module, target.weight.dtype, target.kind == "experts"
        decoder: parametrize.Decoder
        if isinstance(weight, Int8Params):
            scales: Any = weight.SCB
            decoder = parametrize.Int8Parametrization(scales, dtype, lazy, float(recipe.threshold))
        else:
            decoder = parametrize.Bnb4bitParametrization(weight.quant_state, lazy)
            decoder.dtype = dtype
        parametrize.register_codes(module, target.attribute, weight.data, decoder)
        if lazy and hasattr(getattr(module, "config", None), "_experts_implementation"):
            # transformers' other implementations hand all the experts to one kernel.
            module.config = copy.deepcopy(module.config)
            module.config._experts_implementation = "eager"

    def replace(self, old: nn.Module, new: Any, keeps_marks: bool = True) -> None:
        marks = {name: value for name, value in vars(old).items() if not hasattr(new, name)}
        if not keeps_marks:
            marks = {name: value for name, value in marks.items() if name == "embed_scale"}
        vars(new).update(marks, **{name: vars(old)[name] for name in self._KEPT})
        if old is self._model:
            old.__class__, old.__dict__ = type(new), {}
            old.__setstate__(vars(new))
        for parent, name in self._places.get(id(old), ()):
            parent._modules[name] = new
            self._disable_fused_path(parent)

    def _disable_fused_path(self, parent: nn.Module) -> None:
        # In inference PyTorch's encoder hands its layers' weights to one fused kernel.
        if isinstance(parent, nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
            for stack, _ in self._places.get(id(parent), ()):
                for encoder, _ in self._places.get(id(stack), ()):
                    if isinstance(encoder, nn.TransformerEncoder):
                        encoder.use_nested_tensor = False
