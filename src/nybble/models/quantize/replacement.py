"""Putting quantized weights into a model."""

from typing import Any

from torch import Tensor, nn

from nybble.formats.weight import PackedWeight
from nybble.models.experts.installing import install_stack
from nybble.models.quantize.adapted import teach_peft
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.selection import Target, is_scaled_embedding
from nybble.nn import parametrize
from nybble.nn.classes import Classes, classes_for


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

    def install(
        self,
        holders: list[Target],
        weight: PackedWeight,
        recipe: Recipe,
        storage: Any = None,
        transposed: bool = False,
    ) -> None:
        """Give `weight` to all that held one float parameter. `storage` overrides the recipe's.

        If `transposed`, `weight` is a stack of experts with its last two sizes swapped.
        """
        holders = sorted(holders, key=lambda target: target.kind != "embeddings")
        classes = classes_for(weight.format)
        if classes == Classes():
            teach_peft()
        parameter = classes.parameter.from_packed(weight, storage or recipe.quant_storage)
        for target in holders:
            old = target.module
            is_tied = holders[0].kind == "embeddings" and target is not holders[0]
            if target.kind == "embeddings":
                table = classes.tied_embedding if is_tied else classes.embedding
                new = table.on_meta(weight, old.weight.dtype)
                new.padding_idx, new._buffers = old.padding_idx, old._buffers
                new._non_persistent_buffers_set = old._non_persistent_buffers_set
                if is_scaled_embedding(old):
                    old.register_forward_hook(_scale_embeddings, prepend=True)
            elif target.kind in ("linear", "head"):
                linear = classes.tied_linear if is_tied else classes.linear
                new = linear.on_meta(weight, recipe.compute_dtype)
                new.bias, new.source_cls = old.bias, type(old)  # as transformers records it
            elif target.kind == "experts":
                install_stack(old, target.attribute, weight, transposed, recipe.compute_dtype)
                continue
            else:
                decoder = parametrize.Decoder(weight, target.weight.dtype)
                parametrize.register_codes(old, target.attribute, weight.codes, decoder)
                continue
            new.weight = parameter
            self.replace(old, new)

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
