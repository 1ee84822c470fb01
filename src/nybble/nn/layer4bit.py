"""What the 4-bit layers share: finding the weight's state, and checkpoints."""

from typing import Any

import torch
from torch import Tensor

from nybble.formats.four_bit import as_bytes, as_storage
from nybble.formats.quant_state import QuantState
from nybble.nn import checkpoint4bit
from nybble.nn.params4bit import Params4bit
from nybble.nn.quantized_layer import QuantizedLayer, is_sharded


class Layer4bit(QuantizedLayer):
    # FSDP swaps the weight for a plain view of its bytes, so the layer holds the state too.
    quant_state: QuantState | None
    quant_storage: torch.dtype

    def _hold_weight(self, **settings: Any) -> None:
        self.weight = Params4bit(self.weight.data, module=self, **settings)
        self.quant_state, self.quant_storage = None, self.weight.quant_storage

    def _claim_weight(self) -> None:
        if isinstance(self.weight, Params4bit):
            self.weight.module = self
            self.weight._tell_module()

    def _stored_state(self) -> QuantState | None:
        weight = self.weight
        if isinstance(weight, Params4bit):
            return weight.quant_state if weight.bnb_quantized else None
        return self.quant_state

    def _state_for_forward(self, weight: Tensor) -> QuantState:
        state = self.quant_state
        if isinstance(weight, Params4bit):
            if not weight.bnb_quantized:
                weight.quantize_in_place()
            state = weight.quant_state or state
        elif state is not None and weight.dtype != self.quant_storage:
            raise RuntimeError(
                f"the packed weight of this {type(self).__name__} has been cast from "
                f"{self.quant_storage} to {weight.dtype}, which ruins it; under FSDP's mixed "
                "precision, make quant_storage the same as param_dtype"
            )
        if state is None:
            raise RuntimeError(
                f"the weight of this {type(self).__name__} has no quantization state: "
                "it must be a Params4bit that holds values, on a real device"
            )
        return state

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (state := self._stored_state()) is None:
            return
        checkpoint4bit.save_state(state, f"{prefix}weight", destination)
        if is_sharded(self.weight):
            # Distributed checkpoints follow each key by getattr.
            tensors = {key: item for key, item in state.as_dict().items() if torch.is_tensor(item)}
            vars(self.weight).update(tensors, quant_state=state)

    def _load_beside_shards(self, state_dict: dict[str, Any], prefix: str, stored: Tensor) -> None:
        entries = checkpoint4bit.pop_entries(state_dict, f"{prefix}weight")
        if not entries or (stored.dtype, stored.shape) != (self.weight.dtype, self.weight.shape):
            raise ValueError(
                f"a sharded 4-bit weight takes only codes of its own {self.weight.dtype} "
                f"{tuple(self.weight.shape)}, with their scales; load others before sharding"
            )
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        shape, device = self._weight_shape(), self.weight.device
        self.quant_state = checkpoint4bit.load_state(whole, entries, shape, device)

    def _pop_weight(
        self, state_dict: dict[str, Any], prefix: str, stored: Tensor, assigns: bool
    ) -> Params4bit:
        weight, entries = self.weight, checkpoint4bit.pop_entries(state_dict, f"{prefix}weight")
        device = stored.device if assigns else weight.device
        if entries:
            state = checkpoint4bit.load_state(stored, entries, self._weight_shape(), device)
            packed = as_bytes(stored, state.numel()).reshape(-1).to(device, copy=not assigns)
            storage = getattr(weight, "quant_storage", weight.dtype)
            return Params4bit.from_state(as_storage(packed, storage), state)
        checkpoint4bit.check_unquantized(stored, self._weight_shape())
        if not isinstance(weight, Params4bit):
            raise TypeError("floats can only be loaded into a Params4bit")
        if weight.bnb_quantized:
            return Params4bit.from_state(*weight.quantized_like(stored.to(device)))
        return weight.with_data(stored if assigns else stored.to(device, weight.dtype, copy=True))
