"""The 4-bit parameter."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from nybble.formats.four_bit import (
    DEFAULT_BLOCKSIZE,
    as_storage,
    check_quant_type,
    check_storage_dtype,
)
from nybble.formats.quant_state import QuantState
from nybble.formats.scales import check_blocksize
from nybble.formats.untrusted import stored_tensor
from nybble.formats.weight import PackedWeight, WeightFormat
from nybble.formats.weights.four_bit import BY_QUANT_TYPE, state_of, with_state
from nybble.internals.pytorch import make_subclass
from nybble.nn.quantized_parameter import QuantizedParameter

_CUTS = (torch.chunk, torch.split, Tensor.chunk, Tensor.split)


def _of_state(path: str) -> Any:
    """A property that reads the parameter's state, and is absent where the state lacks it."""

    def read(self: "Params4bit") -> Any:
        if (value := operator.attrgetter(f"quant_state.{path}")(self)) is None:
            raise AttributeError(f"the quantization state has no {path}")
        return value

    return property(read)


class Params4bit(QuantizedParameter):
    """A frozen weight in NF4 or FP4.

    It holds floats until `.to(device)` quantizes them, on the CPU too. From then on its data is a
    column of packed codes, viewed as `quant_storage`, and `quant_state` decodes them. `module` is
    the layer that owns it, whose `quant_state` it keeps current.
    """

    blocksize: int
    compress_statistics: bool
    quant_type: str
    quant_state: QuantState | None
    quant_storage: torch.dtype
    bnb_quantized: bool
    module: Any

    # FSDP and distributed checkpoints follow saved keys, such as `weight.absmax`, by getattr.
    absmax, offset, state2 = _of_state("absmax"), _of_state("offset"), _of_state("state2")
    code = quant_map = _of_state("code")
    nested_absmax, nested_quant_map = _of_state("state2.absmax"), _of_state("state2.code")
    nested_blocksize, nested_dtype = _of_state("state2.blocksize"), _of_state("state2.dtype")
    nested_offset = offset

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quant_state: QuantState | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        module: torch.nn.Module | None = None,
        bnb_quantized: bool = False,
        **kwargs: Any,
    ) -> "Params4bit":
        data = torch.empty(0) if data is None else data
        blocksize = DEFAULT_BLOCKSIZE if blocksize is None else blocksize
        check_blocksize(blocksize)
        check_quant_type(quant_type)
        check_storage_dtype(quant_storage)
        self = make_subclass(cls, data, requires_grad)
        vars(self).update(kwargs)  # marks that other libraries put on parameters
        self.blocksize = blocksize
        self.compress_statistics = compress_statistics
        self.quant_type = quant_type
        self.quant_state = quant_state
        self.quant_storage = quant_storage
        # Floats of the state's own size come with a stale state, and are to be quantized afresh.
        self.bnb_quantized = bnb_quantized or (
            isinstance(quant_state, QuantState)
            and data.dtype == quant_storage
            and not (data.is_floating_point() and data.numel() == quant_state.numel())
        )
        self.module = module
        return self

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: Mapping[str, Any],
        requires_grad: bool = False,
        device: Device = "cuda",
        module: torch.nn.Module | None = None,
        **kwargs: Any,
    ) -> "Params4bit":
        """Build a parameter from packed `data` and the checkpoint entries that go with it."""
        state = QuantState.from_dict(quantized_stats, device)
        weight = with_state(stored_tensor("the packed data", data, None), state)
        weight.format.check(weight)
        return cls.from_state(data.to(device=device), state, module, requires_grad)

    @classmethod
    def from_state(
        cls,
        packed: Tensor,
        state: QuantState,
        module: torch.nn.Module | None = None,
        requires_grad: bool = False,
    ) -> "Params4bit":
        """Wrap what `quantize_4bit` returned."""
        quant_type: Any = state.quant_type
        settings = state.blocksize, state.nested, quant_type, packed.dtype
        self = cls(packed, requires_grad, state, *settings, module, True)
        self._tell_module()
        return self

    @classmethod
    def from_packed(cls, weight: PackedWeight, storage: torch.dtype) -> "Params4bit":
        return cls.from_state(as_storage(weight.codes.reshape(-1), storage), state_of(weight))

    @property
    def format(self) -> WeightFormat:
        cls = BY_QUANT_TYPE[self.quant_type]
        return cls.from_options(self.blocksize, bool(self.compress_statistics))

    def quantized_like(self, values: Tensor) -> tuple[Tensor, QuantState]:
        """Quantize `values` with this parameter's settings."""
        owner = "a Params4bit" if self.module is None else type(self.module).__name__
        weight = self.format.quantize(values, f"the {tuple(values.shape)} weight of {owner}")
        return as_storage(weight.codes.view(-1), self.quant_storage), state_of(weight)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Give the pieces of a parameter its class, its settings and its whole state."""
        result = super().__torch_function__(func, types, args, kwargs or {})
        if func not in _CUTS or not args or (args[0].requires_grad and torch.is_grad_enabled()):
            return result  # as parameters, trained pieces would leave the graph
        attributes = args[0]._portable_attributes()
        return tuple(cls(piece, args[0].requires_grad, **attributes) for piece in result)

    def state_tensors(self) -> list[Tensor]:
        return [] if self.quant_state is None else self.quant_state.tensors()

    def _is_quantized(self) -> bool:
        return self.bnb_quantized

    def _hold_quantized(self, values: Tensor) -> None:
        packed, self.quant_state = self.quantized_like(values)
        self.requires_grad, self.grad = False, None
        self.data, self.bnb_quantized = packed, True
        self._tell_module()

    def _attributes_on(self, device: torch.device) -> dict[str, Any]:
        state = self.quant_state
        return vars(self) | {"quant_state": None if state is None else state.moved_to(device)}

    def _adopt(self, other: "Params4bit") -> None:
        vars(self).update(vars(other), module=self.module)
        self._tell_module()

    def _tell_module(self) -> None:
        # FSDP may clear the state of a quantized weight, which the layer must then still have.
        if self.module is not None and not (self.bnb_quantized and self.quant_state is None):
            self.module.quant_state, self.module.quant_storage = (
                self.quant_state,
                self.quant_storage,
            )

    def _portable_attributes(self) -> dict[str, Any]:
        return vars(self) | {"module": None}  # a copied layer claims its weight again
