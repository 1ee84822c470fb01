"""Whole models. Only this package knows transformers, and imports it only where it is needed."""

from nybble.models.quantize import quantize_model
from nybble.models.report import QuantizationReport

__all__ = ["QuantizationReport", "quantize_model"]
