"""Whole models. transformers and peft are imported only where they are needed."""

from nybble.models.hub.loading import LoadedModel, load_model, register_readers
from nybble.models.merge.lora import MergedModel, merge_lora
from nybble.models.merge.report import MergeReport
from nybble.models.quantize.dequantize import dequantize_model
from nybble.models.quantize.model import quantize_model
from nybble.models.quantize.report import QuantizationReport
from nybble.moved import old_submodules

__getattr__ = old_submodules(__name__)
__all__ = [
    "LoadedModel",
    "MergeReport",
    "MergedModel",
    "QuantizationReport",
    "dequantize_model",
    "load_model",
    "merge_lora",
    "quantize_model",
    "register_readers",
]
