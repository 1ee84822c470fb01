"""Whole models. Only this package knows transformers and peft; it imports them where needed."""

from nybble.models.loading import LoadedModel, load_model
from nybble.models.merge import MergedModel, MergeReport, merge_lora
from nybble.models.quantize import quantize_model
from nybble.models.report import QuantizationReport

__all__ = [
    "LoadedModel",
    "MergeReport",
    "MergedModel",
    "QuantizationReport",
    "load_model",
    "merge_lora",
    "quantize_model",
]
