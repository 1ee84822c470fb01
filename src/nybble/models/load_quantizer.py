"""A transformers plug-in that quantizes each weight as it is read from the checkpoint."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble.errors import ModelError
from nybble.models.quantize import LayerReplacer, Recipe
from nybble.models.report import QuantizationReport, model_bytes
from nybble.models.selection import select_layers
from nybble.nn.quantized_parameter import QuantizedParameter

_METHOD = "nybble"


@register_quantization_config(_METHOD)
class QuantizeOnLoad(QuantizationConfigMixin):
    def __init__(self, quant: str) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.quant = quant


@register_quantizer(_METHOD)
class LoadQuantizer(HfQuantizer):
    """After loading, `report` says what it did."""

    report: QuantizationReport

    def __init__(self, quantization_config: QuantizeOnLoad, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.recipe = Recipe(quantization_config.quant)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.layers, self._skipped = select_layers(model, list(self._tied_modules(model)))
        self._float_bytes = {name: layer.weight.nbytes for name, layer in self.layers.items()}

    @staticmethod
    def _tied_modules(model: Any) -> set[str]:
        # The skeleton's weights are not tied yet. The head has a better reason of its own.
        keys = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        names = {key.removesuffix(".weight") for key in keys if key.endswith(".weight")}
        return {
            name for name in names if model.get_submodule(name) is not model.get_output_embeddings()
        }

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        layer_name, _, leaf = param_name.rpartition(".")
        return leaf == "weight" and layer_name in self.layers

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        # transformers reserves device memory by this, ahead of loading.
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        return 1 if self.recipe.quant == "int8" else 0.5

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        replacer = LayerReplacer(model)
        saved = 0
        for name, layer in self.layers.items():
            if not isinstance(layer.weight, QuantizedParameter):
                raise ModelError(f"the checkpoint has no weight for {name}")
            new = self.recipe.layer_around(layer.weight, layer.bias)
            replacer.replace(layer, new)
            saved += self._float_bytes[name] - model_bytes(new) + getattr(layer.bias, "nbytes", 0)
        size = model_bytes(model)
        self.report = QuantizationReport(
            self.recipe.quant, size + saved, size, tuple(self.layers), self._skipped
        )

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return True


class _Quantize(ConversionOps):
    def __init__(self, quantizer: LoadQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {key: self._converted(key, value) for key, value in input_dict.items()}

    def _converted(self, key: str, value: Any) -> Any:
        if not self._quantizer.param_needs_quantization(None, key):
            return value
        name = key.removesuffix(".weight")
        layer, values = self._quantizer.layers[name], value[0] if isinstance(value, list) else value
        try:
            # transformers checks no shapes of weights that are quantized.
            if values.shape != layer.weight.shape:
                raise ValueError(
                    f"{key} has shape {tuple(values.shape)} in the checkpoint, "
                    f"but the configuration asks for {tuple(layer.weight.shape)}"
                )
            return self._quantizer.recipe.quantize(values, layer, name)
        except ValueError as error:
            raise UnusableWeight(str(error)) from error


class UnusableWeight(BaseException):
    """Not an Exception, which transformers would swallow and replace by one without the cause."""
