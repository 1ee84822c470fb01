"""What the 4-bit layers share: finding the weight's state, and checkpoints."""

from typing import Any

from torch import Tensor

from nybble.formats.four_bit import as_bytes, as_storage
from nybble.formats.quant_state import QuantState
from nybble.nn import checkpoint4bit
from nybble.nn.params4bit import Params4bit
from nybble.nn.quantized_layer import QuantizedLayer


class Layer4bit(QuantizedLayer):
    # FSDP swaps the weight for a plain view of its bytes, so the layer holds the state too.
    quant_state: QuantState | None

    def _hold_weight(self, **settings: Any) -> None:
        self.weight = Params4bit(self.weight.data, module=self, **settings)
        self.quant_state = None

    def _claim_weight(self) -> None:
        if isinstance(self.weight, Params4bit):
            self.weight.module, self.quant_state = self, self.weight.quant_state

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
        if (state := self._stored_state()) is not None:
            checkpoint4bit.save_state(state, f"{prefix}weight", destination)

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
