"""Replacing a model's linear layers by quantized ones."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from nybble.formats.four_bit import DEFAULT_BLOCKSIZE, check_storage_dtype
from nybble.formats.scales import check_blocksize
from nybble.models.report import QuantizationReport, model_bytes
from nybble.models.selection import is_conv1d, is_linear, select_layers
from nybble.nn import int8params
from nybble.nn.int8params import Int8Params
from nybble.nn.linear4bit import Linear4bit
from nybble.nn.linear8bit import Linear8bitLt
from nybble.nn.params4bit import Params4bit, quantize_weight
from nybble.nn.quantized_layer import QuantizedLayer
from nybble.nn.quantized_parameter import check_finite
from nybble.ops.checks import check_float
from nybble.ops.int8 import check_threshold

QUANTS = ("nf4", "fp4", "int8")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to quantize each layer. The fields are `quantize_model`'s arguments."""

    quant: str = "nf4"
    blocksize: int = DEFAULT_BLOCKSIZE
    compress_statistics: bool = True
    compute_dtype: torch.dtype | None = None
    quant_storage: torch.dtype = torch.uint8
    threshold: float = 6.0

    def __post_init__(self) -> None:
        if self.quant not in QUANTS:
            raise ValueError(f"quant must be one of {', '.join(QUANTS)}, got {self.quant!r}")
        check_blocksize(self.blocksize)
        check_storage_dtype(self.quant_storage)
        check_threshold(self.threshold)
        if self.compute_dtype is not None:
            check_float("compute_dtype", self.compute_dtype)

    def quantize(self, values: Tensor, layer: nn.Module, name: str) -> nn.Parameter:
        """Return the quantized form of `values`, the weight of the float `layer`."""
        values, name = values.T if is_conv1d(layer) else values, f"the weight of {name}"
        if self.quant == "int8":
            codes, scales = int8params.quantize_weight(values, name)
            return Int8Params(codes, SCB=scales)
        packed, state = quantize_weight(
            values,
            name,
            blocksize=self.blocksize,
            compress_statistics=self.compress_statistics,
            quant_type=self.quant,
            quant_storage=self.quant_storage,
        )
        return Params4bit.from_state(packed, state)

    def layer_around(self, weight: Any, bias: nn.Parameter | None) -> nn.Module:
        """Return a layer that holds `weight`, as `quantize` made it."""
        layer: QuantizedLayer
        if self.quant == "int8":
            rows, columns = weight.shape
            layer = Linear8bitLt(columns, rows, False, False, float(self.threshold), device="meta")
        else:
            rows, columns = weight.quant_state.shape
            layer = Linear4bit(
                columns,
                rows,
                False,
                self.compute_dtype,
                quant_storage=self.quant_storage,
                device="meta",
            )
        layer.weight = weight
        layer.register_parameter("bias", bias)
        layer._claim_weight()
        return layer


@torch.inference_mode(False)  # the layers must stay usable for training
def quantize_model(
    model: nn.Module,
    quant: str = "nf4",
    *,
    skip: Iterable[str] | None = None,
    blocksize: int = DEFAULT_BLOCKSIZE,
    compress_statistics: bool = True,
    compute_dtype: torch.dtype | None = None,
    quant_storage: torch.dtype = torch.uint8,
    threshold: float = 6.0,
) -> QuantizationReport:
    """Quantize the `nn.Linear` and GPT-2 `Conv1D` layers of `model` in place, where they are.

    A language model's output head stays as it is. If any weight cannot be quantized, this raises
    before it changes anything.

    Args:
        quant: "nf4", "fp4" or "int8".
        skip: modules to leave alone, with all below them. An entry is one or more dotted parts of
            a name, with wildcards if need be: "down_proj", "layers.0", "layers.*.mlp".
        blocksize, compress_statistics, compute_dtype, quant_storage: as for `Linear4bit`.
        threshold: as for `Linear8bitLt`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    recipe = Recipe(quant, blocksize, compress_statistics, compute_dtype, quant_storage, threshold)
    layers, skipped = select_layers(model, skip)
    names = tuple(layers)
    for name in names:
        _check_quantizable(layers[name].weight, name or "the model")

    bytes_before = model_bytes(model)
    replacer = LayerReplacer(model)
    # By id, so that each float weight is freed as soon as its last layer is gone.
    weight_ids = {name: id(layer.weight) for name, layer in layers.items()}
    quantized: dict[int, nn.Parameter] = {}
    for name in names:
        layer, key = layers.pop(name), weight_ids[name]
        if key not in quantized:
            quantized[key] = recipe.quantize(layer.weight, layer, name)
        replacer.replace(layer, recipe.layer_around(quantized[key], layer.bias))
    if names:
        _describe_in_config(model, recipe)
    return QuantizationReport(quant, bytes_before, model_bytes(model), names, skipped)


def _describe_in_config(model: nn.Module, recipe: Recipe) -> None:
    """Without this, `from_pretrained` would take the codes of a saved model for weights."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return
    is_int8, dtype = recipe.quant == "int8", recipe.compute_dtype or model.dtype
    unquantized = [
        name
        for name, module in model.named_modules()
        if is_linear(module) and not isinstance(module, QuantizedLayer)
    ]
    model.config.quantization_config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": not is_int8,
        "load_in_8bit": is_int8,
        "bnb_4bit_quant_type": "fp4" if is_int8 else recipe.quant,
        "bnb_4bit_use_double_quant": bool(recipe.compress_statistics),
        "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        "bnb_4bit_quant_storage": str(recipe.quant_storage).removeprefix("torch."),
        "llm_int8_threshold": float(recipe.threshold),
        "llm_int8_skip_modules": unquantized,
    }


def _check_quantizable(weight: Tensor, name: str) -> None:
    if weight.is_meta:
        raise ValueError(f"cannot quantize the weight of {name}: it is on the meta device")
    if weight.numel():
        check_finite(torch.stack(weight.detach().aminmax()), f"the weight of {name}")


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

    def replace(self, old: nn.Module, new: Any) -> None:
        marks = {name: value for name, value in vars(old).items() if not hasattr(new, name)}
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
