"""bitsandbytes' layers for NF4 and FP4."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from nybble.formats.quant_state import QuantState
from nybble.formats.weight import PackedWeight, WeightFormat
from nybble.formats.weights.four_bit import BY_QUANT_TYPE, FP4, with_state
from nybble.internals.pytorch import as_plain_tensors
from nybble.nn.bnb.params4bit import Params4bit
from nybble.nn.classes import ADAPTERS, Classes
from nybble.nn.layers import QuantizedEmbedding, QuantizedLinear, TiedLayer
from nybble.nn.quantized_layer import QuantizedLayer, is_sharded
from nybble.variants import derive_constructor


class Layer4bit(QuantizedLayer):
    # FSDP swaps the weight for a plain view of its bytes, so the layer holds the state too.
    quant_state: QuantState | None
    quant_storage: torch.dtype

    def __init_subclass__(cls, quant_type: str | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        if quant_type is not None:
            derive_constructor(cls, {}, {"quant_type": quant_type})

    def _hold_weight(self, **settings: Any) -> None:
        self.weight = Params4bit(self.weight.data, **settings)

    def _claim_weight(self) -> None:
        if isinstance(weight := self._parameters.get("weight"), Params4bit):
            weight.module = self
            weight._tell_module()

    def _packed(self, weight: Any) -> PackedWeight | None:
        if isinstance(weight, Params4bit):
            state = (
                (weight.quant_state or self._give_back(weight)) if weight.bnb_quantized else None
            )
        elif (state := self.quant_state) is not None and weight.dtype != self.quant_storage:
            raise RuntimeError(
                f"the packed weight of this {type(self).__name__} has been cast from "
                f"{self.quant_storage} to {weight.dtype}, which ruins it; under FSDP's mixed "
                "precision, make quant_storage the same as param_dtype"
            )
        with as_plain_tensors():  # `Params4bit.__torch_function__` would slow every call
            return None if state is None else with_state(weight, state)

    def _give_back(self, weight: Params4bit) -> QuantState | None:
        """Restore the state of a weight that has lost it."""
        weight.quant_state = self.quant_state
        return self.quant_state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weight = self._parameters.get("weight")
        if isinstance(weight, Params4bit) and weight.bnb_quantized and weight.quant_state is None:
            self._give_back(weight)  # so that it moves with the codes
        return super()._apply(fn, recurse)

    def _stored(self) -> PackedWeight | None:
        weight = self.weight
        if isinstance(weight, Params4bit) or self.quant_state is None:
            return self._packed(weight)
        if is_sharded(weight):  # distributed checkpoints follow each key by getattr
            weight.quant_state = self.quant_state
        return with_state(torch.empty(0, dtype=torch.uint8), self.quant_state)

    def _format(self) -> WeightFormat:
        packed = None if isinstance(self.weight, Params4bit) else self._stored()
        return packed.format if packed else getattr(self.weight, "format", FP4())

    def _describe_format(self) -> str:
        return f"quant_type={getattr(self.weight, 'quant_type', None)}"

    def _parameter_for(self, weight: PackedWeight) -> Params4bit:
        storage = getattr(self.weight, "quant_storage", self.weight.dtype)
        return Params4bit.from_packed(weight, storage)


def fix_4bit_weight_quant_state_from_module(module: Layer4bit) -> None:
    """Make `module.weight` a `Params4bit` with its state again, after FSDP has taken either."""
    weight, state = module.weight, module.quant_state
    if state is None or getattr(weight, "quant_state", None) is not None:
        return
    if isinstance(weight, Params4bit):
        module._give_back(weight)
    else:
        module._packed(weight)  # refuses codes that have been cast
        module.weight = Params4bit.from_state(weight.data, state)


class Linear4bit(Layer4bit, QuantizedLinear):
    """`QuantizedLinear` with its weight in NF4 or FP4.

    Args:
        compute_dtype: cast the input to this for the product; by default it is used as it is.
        compress_statistics: quantize the scales too, which saves 0.37 bits a weight.
        quant_storage: the dtype that the packed bytes are viewed as, for FSDP.
        blocksize: weights that share a scale; 64 by default.
    """

    # Libraries that replace `forward` read this, and call `set_compute_type` if it is false.
    compute_type_is_set = False

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
        *,
        blocksize: int | None = None,
    ) -> None:
        super().__init__(input_features, output_features, FP4(), bias, compute_dtype, device)
        self.compute_type_is_set = compute_dtype is not None
        self._hold_weight(
            blocksize=blocksize,
            compress_statistics=compress_statistics,
            quant_type=quant_type,
            quant_storage=quant_storage,
        )

    @classmethod
    def on_meta(cls, weight: PackedWeight, compute_dtype: torch.dtype | None) -> Any:
        return cls(weight.shape[1], weight.shape[0], False, compute_dtype, device="meta")

    def set_compute_type(self, x: Tensor) -> None:
        """Compute in the dtype of `x` from now on, unless that is float16."""
        if x.dtype in (torch.float32, torch.bfloat16):
            self.compute_dtype = x.dtype


class LinearFP4(Linear4bit, quant_type="fp4"): ...


class LinearNF4(Linear4bit, quant_type="nf4"): ...


class Embedding4bit(Layer4bit, QuantizedEmbedding):
    """`QuantizedEmbedding` with its table in NF4 or FP4."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, FP4(), device, dtype)
        self._hold_weight(
            compress_statistics=False, quant_type=quant_type, quant_storage=quant_storage
        )

    @classmethod
    def on_meta(cls, weight: PackedWeight, dtype: torch.dtype) -> Any:
        return cls(weight.shape[0], weight.shape[1], dtype, device="meta")


class EmbeddingFP4(Embedding4bit, quant_type="fp4"): ...


class EmbeddingNF4(Embedding4bit, quant_type="nf4"): ...


class TiedLinear4bit(TiedLayer, Linear4bit):
    """A `Linear4bit` whose weight is that of an `Embedding4bit`."""


class TiedEmbedding4bit(TiedLayer, Embedding4bit):
    """An `Embedding4bit` whose table is that of another."""


ADAPTERS |= dict.fromkeys(
    BY_QUANT_TYPE.values(),
    Classes(Params4bit, Linear4bit, Embedding4bit, TiedLinear4bit, TiedEmbedding4bit),
)
