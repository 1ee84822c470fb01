"""Choosing the weights of a model to quantize, and putting quantized layers in their place."""

from nybble.moved import forward_to

__getattr__ = forward_to("models.quantize.model", "quantize_model", "quantize_selection")
