"""Layers that share the quantized table of an embedding."""

from typing import Any

import torch

from nybble.nn.embedding4bit import Embedding4bit
from nybble.nn.embedding8bit import Embedding8bit
from nybble.nn.linear4bit import Linear4bit
from nybble.nn.linear8bit import Linear8bitLt
from nybble.nn.quantized_layer import QuantizedLayer


class TiedLayer(QuantizedLayer):
    """Leaves its weight out of checkpoints: the layer that it is tied to saves and loads it."""

    def _save_to_state_dict(self, *args: Any) -> None:
        with self._weight_hidden():
            torch.nn.Module._save_to_state_dict(self, *args)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.pop(f"{prefix}weight", None)  # a float checkpoint has it under both names
        with self._weight_hidden():
            torch.nn.Module._load_from_state_dict(self, state_dict, prefix, *args)


class TiedLinear4bit(TiedLayer, Linear4bit):
    """A `Linear4bit` whose weight is that of an `Embedding4bit`."""


class TiedLinear8bit(TiedLayer, Linear8bitLt):
    """A `Linear8bitLt` whose weight is that of an `Embedding8bit`."""


class TiedEmbedding4bit(TiedLayer, Embedding4bit):
    """An `Embedding4bit` whose table is that of another."""


class TiedEmbedding8bit(TiedLayer, Embedding8bit):
    """An `Embedding8bit` whose table is that of another."""
